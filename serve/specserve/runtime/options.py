"""A request's options and their ranges. The client and the server both check them here."""

from dataclasses import dataclass
from numbers import Integral, Real

from .errors import InvalidRequest, brief

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_INPUT_IDS = 2**21

_COLDEST = 1e-5  # dividing by less could overflow, and its limit is the argmax anyway
_INT32_MAX = 2**31 - 1
_WHOLE_RANGES = {
    "max_tokens": (1, _INT32_MAX),
    "min_tokens": (0, _INT32_MAX),
    "top_k": (0, _INT32_MAX),
    "seed": (0, 2**64 - 1),
    "draft_tokens": (0, _INT32_MAX),
    "end_id": (-1, _INT32_MAX),
}
_REAL_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "repetition_penalty": (2**-10, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


@dataclass(frozen=True)
class Options:
    max_tokens: int = 256
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    draft_tokens: int | None = None
    end_id: int | None = None
    reuse_prefix: bool = True
    input_ids: tuple[int, ...] = ()  # follow the prompt's own tokens

    def __post_init__(self) -> None:
        for name, whole_range in _WHOLE_RANGES.items():
            self._check_range(name, Integral, "a whole number", *whole_range)
        for name, real_range in _REAL_RANGES.items():
            self._check_range(name, Real, "a number", *real_range)
        if self.min_tokens > self.max_tokens:
            raise InvalidRequest(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}). "
                "Lower the first or raise the second."
            )
        if not isinstance(self.reuse_prefix, bool):
            raise InvalidRequest(f"reuse_prefix is {brief(self.reuse_prefix)}, but must be True or False.")
        self._check_stop()
        self._check_input_ids()

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1

    @property
    def divisor(self) -> float:
        """What logits are divided by, before the penalties."""
        return 1.0 if self.temperature < _COLDEST else self.temperature

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def nucleus(self) -> float:
        """The top-p mass. As in TensorRT-LLM, whose example clients send it, 0 means no cut."""
        return self.top_p or 1.0

    def _check_range(self, name: str, kind: type, noun: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if value is None and getattr(Options, name) is None:
            return
        # Written so that NaN fails the comparison.
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
            bound = f"{low:.3g}" if isinstance(low, float) else low
            raise InvalidRequest(f"{name} is {brief(value)}, but must be {noun} from {bound} to {high}.")

    def _check_stop(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS:
            raise InvalidRequest(f"stop has {len(self.stop)} strings; send at most {MAX_STOP_STRINGS}.")
        for text in self.stop:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise InvalidRequest(
                    f"stop holds {brief(text)}; each must be a string of 1 to {MAX_STOP_LENGTH} characters."
                )

    def _check_input_ids(self) -> None:
        ids = self.input_ids
        whole = all(issubclass(kind, Integral) and not issubclass(kind, bool) for kind in set(map(type, ids)))
        if len(ids) > MAX_INPUT_IDS or not whole or (ids and not 0 <= min(ids) <= max(ids) <= _INT32_MAX):
            raise InvalidRequest(
                f"input_ids is {brief(ids)}, but must be at most {MAX_INPUT_IDS} token ids, each from 0."
            )
