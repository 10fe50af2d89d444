"""A TensorRT-LLM engine under the speculation loop. Every round is a request of its own."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

import numpy as np

from ..cost import CostCurve
from ..interfaces import KeepDrafting, Proposal, TokenRequest
from ..manifest import EngineEntry
from . import requests
from .bls import EngineModel

# A first guess at a step, until one has been measured: a fixed part, and reading the weights once.
_STEP_SECONDS, _BYTES_PER_SECOND = 0.001, 1.5e12


class BlsEngine:
    plain_run = 16
    gives_confidences = False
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

    @asynccontextmanager
    async def open(self, request: TokenRequest) -> AsyncIterator["BlsSession"]:
        requests.check_options(request.options, self.vocab_size)
        yield BlsSession(self, request)

    async def call(self, tensors: requests.Tensors, rows: int, reads_much: bool) -> AsyncGenerator[list[int], None]:
        """Run a call that computes `rows` positions in each step, and learn what a step costs."""
        self._rows_in_flight += rows
        try:
            started, sharing = time.perf_counter(), self._rows_in_flight
            async with aclosing(self._model.call(tensors)) as responses:
                async for tokens in responses:
                    if not reads_much:
                        others = max(sharing, self._rows_in_flight) - rows
                        steps = len(tokens) if rows == 1 else 1
                        self.cost.observe(rows + others * self._replicas, (time.perf_counter() - started) / steps)
                    started, sharing, reads_much = time.perf_counter(), self._rows_in_flight, False
                    yield tokens
        finally:
            self._rows_in_flight -= rows


class BlsSession:
    def __init__(self, engine: BlsEngine, request: TokenRequest) -> None:
        self._engine = engine
        self._request = request
        self._seen = 0

    async def propose(self, tokens: Sequence[int], count: int, keep_drafting: KeepDrafting) -> Proposal:
        tensors = requests.generation(self._request, self._engine.details, tokens, count, greedy=True)
        return Proposal([token async for part in self._call(tensors, tokens, rows=1) for token in part])

    async def verify(self, tokens: Sequence[int], proposal: Sequence[int]) -> list[int]:
        tensors = requests.verification(self._request, self._engine.details, tokens, proposal)
        return [token async for part in self._call(tensors, tokens, rows=len(proposal) + 1) for token in part]

    def stream(self, tokens: Sequence[int], count: int) -> AsyncGenerator[list[int], None]:
        request, options = self._request, self._request.options
        # A streaming call beside another call can deadlock Triton (see watchdog.py), so a short run is fetched whole.
        streaming = count > self._engine.plain_run
        if not streaming and not self._seen and options.draft_tokens != 0:
            count = 1  # the answer's first token does not wait for the rest of its run
        tensors = requests.generation(request, self._engine.details, tokens, count, options.greedy)
        return self._call({**tensors, "streaming": requests.scalar(streaming, np.bool_)}, tokens, rows=1)

    def _call(self, tensors: requests.Tensors, tokens: Sequence[int], rows: int) -> AsyncGenerator[list[int], None]:
        unread, self._seen = len(tokens) - self._seen, len(tokens)
        return self._engine.call(tensors, rows, reads_much=unread > 4 * self._engine.plain_run)
