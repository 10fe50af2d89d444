"""Lets a draft with another tokenizer follow a sampling target's draws, which are made by the target's own ids.

The target takes the token whose score plus noise is highest. For a draft that has nearly the target's scores, the noise
says all that is left to know. An unrelated draft's own error is larger than the noise, and it does best to count only a
part of that. How much is learned while serving.
"""

import math
from collections.abc import Callable, Sequence

from ...api.tokens import matching_prefix
from ..acceptance import Acceptance, Predictor, log_odds

Noise = Callable[[int, int, Sequence[int]], Sequence[float]]  # the target's, for a seed, a position and some tokens
Evidence = tuple[float, float]  # a candidate's log odds without noise, and how far the whole noise would move them

_LEAST_TRUST = 0.1


class Coupling:
    """A server's requests share one."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._predictor = Predictor([0.0], [1.0, 0.7], weight_rate=0.01, slope_rate=0.01, offset_rate=0, bound=12)

    @property
    def trust(self) -> float:
        """The part of the noise that counts."""
        own, noise = self._predictor.slopes
        return min(max(noise / max(own, _LEAST_TRUST), _LEAST_TRUST), 1.0)

    def drawn(
        self, seed: int, start: int, before: Sequence[int], texts: Sequence[Sequence[int]], chances: Sequence[float]
    ) -> tuple[list[float], list[Evidence]]:
        """The candidates' chances once the noise is known. They add up to as much as before.

        Each of the `texts` is the target's tokens from position `start` on, and gets the noise of the first that is not
        one of those `before` it. If it has changed one of those, it competes against that token, at that position.
        """
        trust, shares = self.trust, list(chances)
        forks = [min(matching_prefix(text, before), len(text) - 1) for text in texts]
        later: list[int] = []  # the candidates that keep the token at this fork
        for fork in sorted(set(forks), reverse=True):
            here = [index for index, each in enumerate(forks) if each == fork]
            tokens = [*(texts[index][fork] for index in here), *(before[fork : fork + 1] if later else ())]
            factors = [math.exp(trust * draw) for draw in self._noise(seed, start + fork, tokens)]
            if later:
                scale = factors[-1] * sum(chances[index] for index in later) / sum(shares[index] for index in later)
                for index in later:
                    shares[index] *= scale
            for index, factor in zip(here, factors, strict=False):
                shares[index] *= factor
            later += here
        scale = sum(chances) / sum(shares)
        shares = [share * scale for share in shares]
        odds = zip(map(log_odds, chances), map(log_odds, shares), strict=True)
        return shares, [(plain, (noisy - plain) / trust) for plain, noisy in odds]

    def observe(self, is_chosen: bool, evidence: Evidence) -> None:
        Acceptance(self._predictor).observe(is_chosen, 0, evidence)
