"""What one step of an engine costs, learned while serving."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .budget import StepBudget

_OCTAVES = np.arange(12)  # 1 to 4,096 rows
_KNOTS = np.arange(len(_OCTAVES) + 1) * math.log(2)  # the log of the rows, at the ends of the octaves
_LEVEL_DRIFT, _SLOPE_DRIFT, _NOISE = 0.05, 0.004, 0.08  # standard deviations, in log seconds
_LARGEST_SURPRISE = 0.4
_EAGER_OBSERVATIONS, _OBSERVATION_SECONDS = 16, 0.1


class CostCurve:
    """Seconds for a step, against the rows (token positions, over all requests) that it computes.

    Log time is a level plus a slope for each doubling of the rows, tracked by a Kalman filter. The
    level moves fast, as context lengths and the machine's state do. The slopes belong to the
    hardware and move slowly, so a measurement at one size corrects the estimates at all others.
    """

    budget: StepBudget | None = None  # Without one, a step takes the rows of all requests.
    _last_rows: tuple[float, ...] | None = None
    _last_seconds: NDArray[np.float64]

    def __init__(self, seconds: float, knee: float, budget: StepBudget | None = None) -> None:
        """Start from a guess: `seconds` for one row, and twice that for `knee` rows."""
        rows = 2.0 ** (_OCTAVES + 0.5)
        self._state = np.concatenate([[np.log(seconds)], rows / (rows + knee)])
        self._covariance = np.diag([25.0] + [0.15**2] * len(_OCTAVES))
        self._drift = np.diag([_LEVEL_DRIFT**2] + [_SLOPE_DRIFT**2] * len(_OCTAVES))
        self._log_seconds = _AT_KNOTS @ self._state
        self.measured, self.guess, self.budget = False, seconds, budget
        self._observed: dict[int, tuple[int, float]] = {}  # for each number of rows, how often and when last

    def seconds(self, rows: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.exp(np.interp(np.log(np.maximum(rows, 1)), _KNOTS, self._log_seconds)))

    def remembered(self, rows: tuple[float, ...]) -> NDArray[np.float64]:
        """`seconds`, kept until the next measurement, because plans ask the same again and again."""
        if rows != self._last_rows:
            self._last_rows, self._last_seconds = rows, self.seconds(rows)
        return self._last_seconds

    def observe_sparingly(self, rows: int, seconds: float, now: float) -> None:
        """An observation is slow beside the rest of a round on the host. So once a size is known, most are skipped."""
        count, last = self._observed.get(rows, (0, -math.inf))
        if count < _EAGER_OBSERVATIONS or now - last >= _OBSERVATION_SECONDS:
            self._observed[rows] = count + 1, now
            self.observe(rows, seconds)

    def observe(self, rows: int, seconds: float) -> None:
        features = _features(rows)
        surprise = math.log(max(seconds, 1e-7)) - float(features @ self._state)
        if self.measured:  # One stall must not move the estimate far.
            surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        self.measured, self._last_rows = True, None
        self._covariance += self._drift
        spread = self._covariance @ features
        gain = spread / (features @ spread + _NOISE**2)
        self._state += gain * surprise
        self._covariance -= gain[:, None] * spread
        self._state[1:] = np.minimum(np.maximum(self._state[1:], 0.0), 1.1)  # np.clip is several times slower.
        self._log_seconds = _AT_KNOTS @ self._state


@functools.lru_cache(maxsize=1024)
def _features(rows: int) -> NDArray[np.float64]:
    """1 for the level, and then how much of each octave lies below `rows`, in logs."""
    return np.concatenate([[1.0], np.clip(math.log2(max(rows, 1)) - _OCTAVES, 0.0, 1.0) * math.log(2)])


_AT_KNOTS = np.array([_features(2**octave) for octave in range(len(_KNOTS))])
