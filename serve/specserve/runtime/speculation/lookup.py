"""Prompt lookup: find where the sequence's last tokens came before, and propose what followed them."""

from collections.abc import Sequence

from ..api.results import DraftSource
from ..api.tokens import TokenRequest
from .acceptance import Acceptance, Predictor
from .drafters import outcomes
from .interfaces import Verdict
from .plan import DraftPlan, FreeOffer
from .tree import Tree

_NGRAMS = (6, 3, 2, 1)
LONGEST_MATCH = 16  # longer matches are all as good as certain


class PromptLookup:
    def __init__(self) -> None:
        priors = [length / (length + 3) for length in range(1, LONGEST_MATCH + 1)]
        self._by_match_length = {greedy: Predictor(priors) for greedy in (True, False)}

    def open(self, request: TokenRequest) -> "LookupDrafter":
        return LookupDrafter(Acceptance(self._by_match_length[request.options.greedy]))


class LookupDrafter:
    source: DraftSource = "lookup"
    hidden_layers: Sequence[int] = ()

    def __init__(self, acceptance: Acceptance) -> None:
        self._acceptance = acceptance
        self._index = SuffixLookup()
        self._found: list[int] = []
        self._kinds: list[int] = []  # for each token found, the length of the match before it, less one

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> FreeOffer | None:
        self._found, length = self._index.propose(tokens, max_tokens)
        self._kinds = [min(length + offset, LONGEST_MATCH) - 1 for offset in range(len(self._found))]
        return FreeOffer(self.source, list(map(self._acceptance.chance, self._kinds))) if self._found else None

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> None:
        tree.add_chain(self._found[: plan.max_tokens], self.source, map(self._acceptance.chance, self._kinds))

    def observe(self, verdict: Verdict) -> None:
        """Compare the tokens that it found with the target's, even if the plan did not propose them."""
        for hit, kind in zip(outcomes(self._found, verdict.tokens), self._kinds, strict=False):
            self._acceptance.observe(hit, kind)
        self._found = []

    def close(self) -> None:
        self._acceptance.close()


class SuffixLookup:
    """An index over one request's own tokens. Its work is proportional to the tokens added."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}  # n-gram -> where its latest successor is
        self._source = 0  # where the current match continues; 0 if there is none

    def propose(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """Return up to `count` tokens, and the length of the match that they continue."""
        for token in tokens[len(self._tokens) :]:
            self._append(token)
        # The current match wins a tie. When a text is being edited, it is the right place in the original.
        self._source = max((self._source, self._latest_occurrence()), key=self._match_length)
        if not self._source:
            return [], 0
        found = self._tokens[self._source : self._source + count]
        # A match that runs into the end of the sequence is a repeating pattern, so repeat it.
        return [found[i % len(found)] for i in range(count)], self._match_length(self._source)

    def _append(self, token: int) -> None:
        end = len(self._tokens)
        for size in _NGRAMS:
            if size <= end:
                self._followers[tuple(self._tokens[end - size :])] = end
        if self._source:
            self._source = self._source + 1 if self._tokens[self._source] == token else 0
        self._tokens.append(token)

    def _latest_occurrence(self) -> int:
        places = (self._followers.get(tuple(self._tokens[-size:])) for size in _NGRAMS)
        return next((place for place in places if place), 0)

    def _match_length(self, source: int) -> int:
        longest = min(source, LONGEST_MATCH)
        tokens = self._tokens
        return next((n for n in range(longest) if tokens[source - 1 - n] != tokens[-1 - n]), longest)
