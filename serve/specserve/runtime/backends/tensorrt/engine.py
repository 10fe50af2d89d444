"""A TensorRT-LLM engine under the speculation loop. Every round is a request of its own."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...api.manifest import EngineEntry
from ...api.tokens import TokenRequest
from ...speculation.cost import CostCurve
from . import TensorRtSettings, requests
from .model import EngineModel
from .session import BlsSession

# A first guess at a step, until one has been measured: a fixed part, and reading the weights once.
_STEP_SECONDS, _BYTES_PER_SECOND = 0.001, 1.5e12


class BlsEngine:
    max_branches = 1
    plain_run = 16
    gives_confidences = False
    holds_plans = False
    seed_fixes_text = False

    def __init__(self, entry: EngineEntry, model: EngineModel, replicas: int) -> None:
        """`replicas` is the number of processes like this one that call the engine."""
        assert entry.tensorrt
        self.vocab_size = entry.vocab_size
        self.max_seq_len = entry.max_seq_len
        self.details = entry.tensorrt
        self.takes_bias = entry.settings_as(TensorRtSettings).takes_bias
        self.cost = CostCurve(_STEP_SECONDS + self.details.bytes_per_gpu / _BYTES_PER_SECOND, knee=200)
        self._model = model
        self._replicas = replicas
        self._rows_in_flight = 0

    def open(self, request: TokenRequest) -> BlsSession:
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
