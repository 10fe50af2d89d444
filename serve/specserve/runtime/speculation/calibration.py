"""From a draft model's confidence in each candidate to the chance that the target chooses it, learned while serving.

There are two online logistic regressions. The first takes the draft's confidence alone. The second is for a token
that another drafter, such as prompt lookup, has proposed as well, and takes both opinions. As in `acceptance.py`,
a server's requests share the weights, and each request adds an offset of its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .interfaces import Candidates

_WEIGHT_RATE, _OFFSET_RATE, _CARRY_OVER = 0.004, 0.04, 0.3
_SUREST = 0.985  # the most that a node's children have between them
_UNLISTED_SHARE = 0.1  # of the last candidate's confidence, for a token that is not among the candidates


@dataclass
class Weights:
    """The part that a server's requests share."""

    alone: list[float] = field(default_factory=lambda: [0.0, 1.0])  # for 1 and the draft's log odds
    joint: list[float] = field(default_factory=lambda: [0.5, 0.85, 0.35])  # for 1 and both drafters' log odds
    usual_offset: float = 0.0


@dataclass(frozen=True)
class Estimate:
    """The chances of the tokens that may follow one node, with the evidence that they came from."""

    rates: dict[int, float]
    favourite: int  # the draft model's own choice
    alone: dict[int, Sequence[float]]
    joint: dict[int, Sequence[float]]


class Calibration:
    """One request's view of the weights."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._offset = weights.usual_offset

    def estimate(self, candidates: Candidates, proposed: Mapping[int, float]) -> Estimate:
        """`proposed` holds the tokens that other drafters put at this place, with their own acceptance rates."""
        alone: dict[int, Sequence[float]] = {token: (1, _log_odds(confidence)) for token, confidence in candidates}
        rates = {token: _chance(self._weights.alone, evidence, self._offset) for token, evidence in alone.items()}
        unlisted, joint = min(rates.values()) * _UNLISTED_SHARE, dict[int, Sequence[float]]()
        for token, rate in proposed.items():
            before = rates.get(token, unlisted)
            joint[token] = (1, _log_odds(before), _log_odds(rate))
            after = _chance(self._weights.joint, joint[token])
            rates = {other: each * (1 - after) / (1 - before) for other, each in rates.items()} | {token: after}
        scale = min(1, _SUREST / sum(rates.values()))
        return Estimate({token: rate * scale for token, rate in rates.items()}, candidates[0][0], alone, joint)

    def observe(self, estimate: Estimate, chosen: int) -> None:
        for token, evidence in estimate.alone.items():
            self._offset += _OFFSET_RATE * _learn(self._weights.alone, evidence, token == chosen, self._offset)
        for token, evidence in estimate.joint.items():
            _learn(self._weights.joint, evidence, token == chosen)

    def close(self) -> None:
        self._weights.usual_offset += _CARRY_OVER * (self._offset - self._weights.usual_offset)


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-3), 1 - 1e-3)
    return math.log(chance / (1 - chance))


def _chance(weights: Sequence[float], evidence: Sequence[float], offset: float = 0.0) -> float:
    logit = offset + sum(weight * value for weight, value in zip(weights, evidence, strict=True))
    return 1 / (1 + math.exp(-min(max(logit, -12), 12)))


def _learn(weights: list[float], evidence: Sequence[float], hit: bool, offset: float = 0.0) -> float:
    """Take one step of gradient descent, and return the error."""
    error = hit - _chance(weights, evidence, offset)
    weights[:] = [weight + _WEIGHT_RATE * error * value for weight, value in zip(weights, evidence, strict=True)]
    return error
