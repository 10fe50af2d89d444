"""The chance that a drafted token is accepted, learned while serving. Every drafter uses this one estimator.

It is an online logistic regression. A token's log odds are the sum of a weight for its *kind*, such as a band of the
draft's confidence or the length of a match, and a slope for each piece of *evidence*, such as another estimate's log
odds. A server's requests share those weights. Each request adds an offset, which follows how its own drafts have fared
lately. Only these numbers pass between requests, never text.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

_CARRY_OVER = 0.3  # how far the offset that new requests start from moves towards that of one which has ended


@dataclass
class Predictor:
    """The part that a server's requests share."""

    weights: list[float]  # for each kind
    slopes: Sequence[float] = ()  # for each piece of evidence
    # The step sizes of gradient descent.
    weight_rate: float = 0.04
    slope_rate: float = 0.0
    offset_rate: float = 0.2
    bound: float = 4.0  # on the log odds, so that an estimate recovers quickly after a long run of hits or misses
    usual_offset: float = 0.0


class Acceptance:
    """One request's view of a predictor."""

    def __init__(self, shared: Predictor) -> None:
        self._shared = shared
        self.kinds = len(shared.weights)
        self._offset = shared.usual_offset
        self._least_error = 1.0001 / (1 + math.exp(shared.bound))

    def chance(self, kind: int = 0, evidence: Sequence[float] = ()) -> float:
        shared = self._shared
        logit = shared.weights[kind] + self._offset
        if evidence:
            logit += sum(map(operator.mul, shared.slopes, evidence))
        if not -shared.bound < logit < shared.bound:
            logit = math.copysign(shared.bound, logit)
        return 1 / (1 + math.exp(-logit))

    def observe(self, accepted: bool, kind: int = 0, evidence: Sequence[float] = ()) -> None:
        shared, error = self._shared, accepted - self.chance(kind, evidence)
        if -self._least_error <= error <= self._least_error:
            return  # The estimate is at its bound, and the outcome would only push it further.
        shared.weights[kind] += shared.weight_rate * error
        self._offset += shared.offset_rate * error
        if evidence:
            step = shared.slope_rate * error
            shared.slopes = [slope + step * value for slope, value in zip(shared.slopes, evidence, strict=True)]

    def close(self) -> None:
        self._shared.usual_offset += _CARRY_OVER * (self._offset - self._shared.usual_offset)


def log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-3), 1 - 1e-3)
    return math.log(chance / (1 - chance))
