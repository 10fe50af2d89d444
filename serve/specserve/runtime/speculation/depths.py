"""How far a head's confidence can be trusted at each depth of a draft.

A draft model is as good at its eighth token as at its first. A head is not: it has been trained for a few steps, and
beyond those it may be sure and always wrong.
"""

from collections.abc import Sequence

from ..api.options import MAX_DRAFT_TOKENS

_PRIOR = 3.0  # tokens that went as expected
_MEMORY = 0.995  # for each round. What is forgotten is tried again, so a depth that was given up can come back.


class DepthTrust:
    """A server's requests share it."""

    def __init__(self) -> None:
        self._hits, self._expected = [0.0] * MAX_DRAFT_TOKENS, [0.0] * MAX_DRAFT_TOKENS

    def factors(self, count: int) -> list[float]:
        """For the first depths, the share of the expected acceptances that came about."""
        pairs = zip(self._hits[:count], self._expected, strict=False)
        return [min(1.0, (hits + _PRIOR) / (expected + _PRIOR)) for hits, expected in pairs]

    def observe(self, outcomes: Sequence[bool], chances: Sequence[float]) -> None:
        """Take one round's tested tokens, with the chance that its confidence gave each."""
        self._hits, self._expected = ([each * _MEMORY for each in sums] for sums in (self._hits, self._expected))
        for depth, (hit, chance) in enumerate(zip(outcomes, chances, strict=False)):
            self._hits[depth] += hit
            self._expected[depth] += chance
