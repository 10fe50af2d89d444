"""A TensorRT-LLM engine under the speculation loop. Every round is a request of its own."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np

from ...api.manifest import EngineEntry
from ...api.tokens import TokenRequest
from ...speculation.cost import CostCurve
from ...speculation.interfaces import Candidates, Draft, Verdict
from ...speculation.plan import DraftPlan
from ...speculation.tree import Tree
from . import requests
from .bls import EngineModel

# A first guess at a step, until one has been measured: a fixed part, and reading the weights once.
_STEP_SECONDS, _BYTES_PER_SECOND = 0.001, 1.5e12


class BlsEngine:
    max_branches = 1
    plain_run = 16
    gives_confidences = False
    runs_rounds = False
    seed_fixes_text = False

    def __init__(self, entry: EngineEntry, model: EngineModel, replicas: int) -> None:
        """`replicas` is the number of processes like this one that call the engine."""
        assert entry.tensorrt
        self.vocab_size = entry.vocab_size
        self.max_seq_len = entry.max_seq_len
        self.details = entry.tensorrt
        self.cost = CostCurve(_STEP_SECONDS + self.details.bytes_per_gpu / _BYTES_PER_SECOND, knee=200)
        self._model = model
        self._replicas = replicas
        self._rows_in_flight = 0

    def open(self, request: TokenRequest, hidden_layers: Sequence[int] = ()) -> "BlsSession":
        if hidden_layers:
            raise NotImplementedError("A TensorRT-LLM engine returns no hidden states.")
        requests.check_options(request.options, self.vocab_size)
        return BlsSession(self, request)

    async def call(self, tensors: requests.Tensors, rows: int, has_prefill: bool) -> AsyncGenerator[list[int], None]:
        """Run a call that computes `rows` positions in each step. Steps without a prefill measure the cost."""
        self._rows_in_flight += rows
        try:
            started, sharing = time.perf_counter(), self._rows_in_flight
            async with aclosing(self._model.call(tensors)) as responses:
                async for tokens in responses:
                    if not has_prefill:
                        others = max(sharing, self._rows_in_flight) - rows
                        steps = len(tokens) if rows == 1 else 1
                        self.cost.observe(rows + others * self._replicas, (time.perf_counter() - started) / steps)
                    started, sharing, has_prefill = time.perf_counter(), self._rows_in_flight, False
                    yield tokens
        finally:
            self._rows_in_flight -= rows


class BlsSession:
    def __init__(self, engine: BlsEngine, request: TokenRequest) -> None:
        self._engine = engine
        self._request = request
        self._seen = 0

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        tensors = requests.generation(self._request, self._engine.details, tokens, plan.max_tokens, greedy=True)
        return Draft([token async for part in self._call(tensors, tokens, rows=1) for token in part])

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        raise NotImplementedError("A TensorRT-LLM engine drafts only chains.")

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        tensors = requests.verification(self._request, self._engine.details, tokens, proposal.tokens)
        return Verdict([token async for part in self._call(tensors, tokens, rows=len(proposal) + 1) for token in part])

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        request, options = self._request, self._request.options
        # A streaming call beside another call can deadlock Triton (see watchdog.py), so a short run is fetched whole.
        streaming = count > self._engine.plain_run
        if not streaming and not self._seen and options.draft_tokens != 0:
            count = 1  # The first token is fetched alone, so that it is not delayed by the rest of the run.
        tensors = requests.generation(request, self._engine.details, tokens, count, options.greedy)
        tensors["streaming"] = requests.scalar(streaming, np.bool_)
        async with aclosing(self._call(tensors, tokens, rows=1)) as parts:
            async for part in parts:
                yield Verdict(part)

    def close(self) -> None:
        """Between calls, the engine holds nothing for a request."""

    def _call(self, tensors: requests.Tensors, tokens: Sequence[int], rows: int) -> AsyncGenerator[list[int], None]:
        unseen, self._seen = len(tokens) - self._seen, len(tokens)
        return self._engine.call(tensors, rows, has_prefill=unseen > 4 * self._engine.plain_run)
