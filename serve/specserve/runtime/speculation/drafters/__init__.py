"""What the loop needs of a drafter, and how a drafter scores its guesses."""

import operator
from collections.abc import Sequence
from typing import Protocol

from ...api.results import DraftSource
from ...api.tokens import TokenRequest
from ..interfaces import Verdict
from ..policy import DraftPlan, Offer
from ..tree import Tree


class Drafter(Protocol):
    """One request's source of draft tokens. What it proposes can change the speed, but never the output."""

    source: DraftSource

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> Offer | None:
        """Tell the policy what it can draft in this round, and at what cost. Return None if it has nothing.

        `load` is None for a request with a fixed draft length, where only having an offer matters.
        """

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        """Return the round's tree with its tokens added. This is called only after an offer that the plan uses."""

    def observe(self, verdict: Verdict) -> None:
        """Learn from what the target produced. This is called for every verdict, whoever proposed."""

    def close(self) -> None: ...


class DraftMethod(Protocol):
    """A server's way of drafting. It holds what its requests learn together."""

    def open(self, request: TokenRequest) -> Drafter: ...


def outcomes(guessed: Sequence[int], produced: Sequence[int]) -> list[bool]:
    """Whether each guess was right, up to the first wrong one. Those after it were never tested."""
    hits = list(map(operator.eq, guessed, produced))
    return hits[: hits.index(False) + 1] if False in hits else hits
