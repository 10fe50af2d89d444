"""A TensorRT-LLM engine under the speculation loop. Every round is a request of its own."""

from ...api.manifest import EngineEntry
from ...api.tokens import TokenRequest
from ...speculation.budget import StepBudget
from ...speculation.cost import CostCurve
from . import TensorRtSettings, requests
from .model import EngineModel
from .session import BlsSession
from .timing import StepTimer

# A first guess at a step, until one has been measured: a fixed part, and reading the weights once on an H100.
_STEP_SECONDS, _BYTES_PER_SECOND = 0.3e-3, 2.8e12


class BlsEngine:
    max_branches = 1
    plain_run = 16
    gives_confidences = False
    holds_plans = False
    draft_context: int | None = None
    seed_fixes_text = False

    def __init__(self, entry: EngineEntry, model: EngineModel, replicas: int) -> None:
        """`replicas` is the number of processes like this one that call the engine."""
        assert entry.tensorrt
        self.vocab_size = entry.vocab_size
        self.max_seq_len = entry.max_seq_len
        self.details = entry.tensorrt
        settings = entry.settings_as(TensorRtSettings)
        self.takes_bias = settings.takes_bias
        budget = StepBudget(settings.max_num_tokens, frozenset(self.details.gpus), decodes_singly=requests.has_nucleus)
        self.cost = CostCurve(_STEP_SECONDS + self.details.bytes_per_gpu / _BYTES_PER_SECOND, knee=200, budget=budget)
        self.model = model
        self._replicas = replicas
        self._is_cold = True  # An engine loads its kernels during its first call.

    def open(self, request: TokenRequest) -> BlsSession:
        requests.check_options(request.options, self.vocab_size)
        return BlsSession(self, request)

    def timer(self, rows: int, has_prefill: bool) -> StepTimer:
        """For a call that computes `rows` positions in each step. Steps without a prefill measure the cost."""
        is_slow, self._is_cold = has_prefill or self._is_cold, False
        return StepTimer(self.cost, rows, self._replicas, is_slow)
