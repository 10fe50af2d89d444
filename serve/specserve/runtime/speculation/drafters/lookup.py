"""Prompt lookup: find where the sequence's last tokens came before, and propose what followed them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...api.results import DraftSource
from ...api.tokens import Constraint, TokenRequest
from ..acceptance import Acceptance, Predictor, log_odds
from ..interfaces import Verdict
from ..policy import DraftPlan, FreeOffer
from ..tree import Tree
from . import outcomes

_NGRAMS = (1, 2, 3, 6)
_CHARACTERS = sys.maxunicode + 1
LONGEST_MATCH = 16  # longer matches are all as good as certain


class PromptLookup:
    def __init__(self) -> None:
        priors = [log_odds(length / (length + 3)) for length in range(1, LONGEST_MATCH + 1)]
        self._by_match_length = {greedy: Predictor(list(priors)) for greedy in (True, False)}

    def open(self, request: TokenRequest) -> "LookupDrafter":
        return LookupDrafter(Acceptance(self._by_match_length[request.options.greedy]), request.constraint)


class CopyingDrafter(ABC):
    """Proposes tokens that it finds in some text."""

    source: DraftSource

    def __init__(self, constraint: Constraint | None) -> None:
        self._constraint = constraint
        self._found: list[int] = []
        self._kinds: Sequence[int | None] = ()  # for each token found; None if a grammar forces it

    @abstractmethod
    def _find(self, tokens: Sequence[int], count: int) -> tuple[list[int], list[int]]:
        """Up to `count` tokens that may follow, and the kind under which each one's acceptance is learned."""

    @abstractmethod
    def _estimator(self, kind: int) -> Acceptance: ...

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> FreeOffer | None:
        self._found, self._kinds = self._find(tokens, max_tokens)
        if constraint := self._constraint:
            self._found = found = self._found[: constraint.legal_length(self._found)]
            self._kinds = [None if constraint.forced(found[:i]) else self._kinds[i] for i in range(len(found))]
        return FreeOffer(self.source, self._rates()) if self._found else None

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        tree.add_chain(self._found[: plan.max_tokens], self.source, self._rates())
        return tree

    def observe(self, verdict: Verdict) -> None:
        """Compare the tokens that it found with the target's, even if the plan did not propose them."""
        if self._found:
            for hit, kind in zip(outcomes(self._found, verdict.tokens), self._kinds, strict=False):
                if kind is not None:
                    self._estimator(kind).observe(hit, kind)
            self._found = []

    def _rates(self) -> list[float]:
        return [1.0 if kind is None else self._estimator(kind).chance(kind) for kind in self._kinds]


class LookupDrafter(CopyingDrafter):
    source: DraftSource = "lookup"

    def __init__(self, acceptance: Acceptance, constraint: Constraint | None = None) -> None:
        super().__init__(constraint)
        self._acceptance, self._index = acceptance, SuffixLookup()

    def close(self) -> None:
        self._acceptance.close()

    def _find(self, tokens: Sequence[int], count: int) -> tuple[list[int], list[int]]:
        """A token's kind is the length of the match before it, less one."""
        found, length = self._index.propose(tokens, count)
        return found, [min(length + offset, LONGEST_MATCH) - 1 for offset in range(len(found))]

    def _estimator(self, kind: int) -> Acceptance:
        return self._acceptance


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that a string's fast searches can be used."""
    return "".join([chr(token % _CHARACTERS) for token in tokens])


class SuffixLookup:
    """Searches one request's own tokens as a string. That takes microseconds, and a prompt needs no index first."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._text = ""  # a character for each token
        self._source = 0  # where the current match continues; 0 if there is none

    def propose(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """Return up to `count` tokens, and the length of the match that they continue."""
        self._extend(tokens[len(self._tokens) :])
        # The current match wins a tie. When a text is being edited, it is the right place in the original.
        length, latest = self._match_length(self._source), self._latest_occurrence()
        if latest != self._source and (other := self._match_length(latest)) > length:
            self._source, length = latest, other
        if not self._source:
            return [], 0
        found = self._tokens[self._source : self._source + count]
        # A match that runs into the end of the sequence is a repeating pattern, so repeat it.
        return [found[i % len(found)] for i in range(count)], length

    def _extend(self, new: Sequence[int]) -> None:
        self._tokens += new
        self._text += as_text(new)
        if self._source:
            goes_on = self._tokens[self._source : self._source + len(new)] == list(new)
            self._source = self._source + len(new) if goes_on else 0

    def _latest_occurrence(self) -> int:
        """Where the latest copy of the longest n-gram that came before ends, or 0."""
        text, end = self._text, len(self._text) - 1
        found = 0
        for size in _NGRAMS:  # A longer one cannot end after the latest copy of a shorter one.
            if size > len(text) or (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            found = end = start + size
        return found

    def _match_length(self, source: int) -> int:
        tokens, longest, length = self._tokens, min(source, LONGEST_MATCH), 0
        while length < longest and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
