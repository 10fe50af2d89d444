"""Drafts that cost nothing: what followed the last time that the sequence ended this way."""

from collections.abc import Sequence

_NGRAMS = (6, 3, 2, 1)
LONGEST_MATCH = 16  # longer matches are all as good as certain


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
        # The match being followed wins ties: in an edit it is the right place in the original.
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
