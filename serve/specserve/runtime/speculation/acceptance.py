"""Acceptance rates, learned while serving.

A predictor is an online logistic regression. It has a weight for each kind of evidence, such as a band of
the draft's confidence or the length of a match, and the server's requests share those weights. Each request
adds an offset, which follows how its own drafts have fared lately. Only these numbers pass between requests,
never text.
"""

import math
from collections.abc import Sequence

_WEIGHT_RATE, _OFFSET_RATE, _CARRY_OVER = 0.04, 0.2, 0.3
_LARGEST_LOGIT = 4.0  # With this bound, an estimate recovers quickly after a long run of hits or misses.


class Predictor:
    """The part that a server's requests share."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.weights = [math.log(chance / (1 - chance)) for chance in priors]
        self.usual_offset = 0.0


class Acceptance:
    """One request's view of a predictor."""

    def __init__(self, shared: Predictor) -> None:
        self._shared = shared
        self._offset = shared.usual_offset

    def chance(self, kind: int = 0) -> float:
        return _chance(self._shared.weights[kind] + self._offset)

    def observe(self, accepted: bool, kind: int = 0) -> None:
        logit = self._shared.weights[kind] + self._offset
        if logit >= _LARGEST_LOGIT if accepted else logit <= -_LARGEST_LOGIT:
            return
        error = accepted - _chance(logit)
        self._shared.weights[kind] += _WEIGHT_RATE * error
        self._offset += _OFFSET_RATE * error

    def close(self) -> None:
        """Move the offset that later requests start from towards this request's."""
        self._shared.usual_offset += _CARRY_OVER * (self._offset - self._shared.usual_offset)


def _chance(logit: float) -> float:
    bounded = logit if -_LARGEST_LOGIT < logit < _LARGEST_LOGIT else math.copysign(_LARGEST_LOGIT, logit)
    return 1 / (1 + math.exp(-bounded))
