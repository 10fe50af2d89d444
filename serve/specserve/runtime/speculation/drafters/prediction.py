"""Predicted outputs: follow a text that the caller expects the answer to repeat, and find the place after each edit.

The answer is explained as stretches of the prediction with edits between them. Each matched token adds to an
explanation's score, and each edit takes from it, by more the further it goes. Scores are log odds against an answer
that has nothing to do with the prediction. Tokens that matched before an edit count for every place after it alike,
so in repetitive text the nearest copy wins, until later tokens tell the copies apart.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...api.results import DraftSource
from ...api.tokens import TokenRequest, matching_prefix
from ..acceptance import Acceptance, Predictor
from ..policy import FreeOffer
from .lookup import CopyingDrafter, as_text

_MATCH = 3  # what a matched token adds to a score
_EDIT, _BACKWARDS, _RESUME = 1.0, 2.0, 3.0  # what is taken for any edit, for going back, and for resuming
_DISTANCE = 1.5  # what is taken for the log of the tokens skipped
_NGRAMS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
_LONGEST_BLIND = 3  # Up to this many new tokens are taken to replace as many, before any token has matched again.
_ANCHORS = 3
_SETTLED = 8 * _MATCH  # With this much evidence, no other place is looked for until a token differs.
# A token's kind is the evidence for its place, within these bounds. From `_FOUND` on, the place counts as found.
_WEAKEST, _FOUND, _STRONGEST = -8, 4, 16
# Below these chances nothing is offered. A fixed length gives its round to the first offer, however poor that is.
_LEAST_CHANCE, _LEAST_CHANCE_IF_FIXED = 0.1, 0.5


class Predictions:
    def __init__(self) -> None:
        priors = [min(0.3 + evidence / 2, 4.5) for evidence in range(_WEAKEST, _STRONGEST + 1)]
        self._by_evidence = {greedy: Predictor(list(priors), bound=5) for greedy in (True, False)}

    def open(self, request: TokenRequest) -> "PredictionDrafter":
        return PredictionDrafter(request, self._by_evidence[request.options.greedy])


class PredictionDrafter(CopyingDrafter):
    source: DraftSource = "prediction"

    def __init__(self, request: TokenRequest, shared: Predictor) -> None:
        super().__init__(request.constraint)
        self._follower, self._seen = Follower(request.prediction), len(request.prompt)
        # A long search in vain, as during reasoning, must not cast doubt on the place once it is found.
        self._searching, self._following = Acceptance(shared), Acceptance(shared)

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> FreeOffer | None:
        offer = super().offer(tokens, max_tokens, load)
        least = _LEAST_CHANCE_IF_FIXED if load is None else _LEAST_CHANCE
        return replace(offer, is_expected=True) if offer and offer.acceptance_rates[0] >= least else None

    def close(self) -> None:
        """No offset is carried over, since one caller's prediction says nothing about the next one's."""

    def _find(self, tokens: Sequence[int], count: int) -> tuple[list[int], list[int]]:
        self._follower.extend(tokens[self._seen :])
        self._seen = len(tokens)
        found, evidence = self._follower.propose(count)
        each = (round(evidence) + _MATCH * offset for offset in range(len(found)))
        return found, [min(max(value, _WEAKEST), _STRONGEST) - _WEAKEST for value in each]

    def _estimator(self, kind: int) -> Acceptance:
        return self._following if kind + _WEAKEST >= _FOUND else self._searching


class _Anchor(NamedTuple):
    """Where a stretch that matched came to its end."""

    place: int  # in the prediction
    length: int  # of the answer
    score: float


class Follower:
    """Keeps an answer's place in a prediction."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction, self._text = prediction, as_text(prediction)
        self._answer = ""  # a character for each token, like `_text`
        self._anchors = [_Anchor(0, 0, 0.0)]  # The older ones serve if the latest stretch was a wrong copy.
        self._place: int | None = 0  # of the next token
        self._score = 0.0

    def extend(self, tokens: Sequence[int]) -> None:
        """Take the answer's next tokens."""
        if not (new := as_text(tokens)):
            return
        if self._place is not None:
            matched = matching_prefix(self._prediction[self._place : self._place + len(tokens)], tokens)
            self._place, self._score = self._place + matched, self._score + _MATCH * matched
            if matched < len(tokens):
                if self._evidence >= _MATCH:  # Less than this happens by chance.
                    anchor = _Anchor(self._place, len(self._answer) + matched, self._score)
                    self._anchors = [*self._anchors, anchor][-_ANCHORS:]
                self._place = None
        self._answer += new
        if self._place is None or self._evidence < _SETTLED:
            self._search()

    def propose(self, count: int) -> tuple[list[int], float]:
        """Return up to `count` tokens, and the log odds that they are from the right place."""
        if self._place is None:
            return [], 0.0
        return list(self._prediction[self._place : self._place + count]), self._evidence

    @property
    def _evidence(self) -> float:
        return self._score - self._anchors[-1].score

    def _search(self) -> None:
        # A tie goes to the current place, and then to the first that was found.
        for place in dict.fromkeys(self._candidates()):
            matched = self._match_length(place)
            score = max(self._score_from(anchor, place, matched) for anchor in self._anchors)
            if self._place is None or score > self._score:
                self._place, self._score = place, score

    def _candidates(self) -> Iterator[int]:
        """The places after the copies of the answer's last tokens that are nearest to an anchor or the beginning."""
        text, answer, latest = self._text, self._answer, self._anchors[-1]
        if (since := len(answer) - latest.length) <= _LONGEST_BLIND and latest.place + since < len(text):
            yield latest.place + since
        for size in _NGRAMS:
            if size > len(answer) - self._anchors[0].length or (first := text.find(ngram := answer[-size:])) < 0:
                return
            yield first + size
            for anchor in self._anchors:
                if (inserted := len(answer) - size - anchor.length) >= 0:
                    starts = (
                        text.find(ngram, anchor.place),
                        text.find(ngram, anchor.place + inserted),
                        text.rfind(ngram, 0, anchor.place + size - 1),
                    )
                    yield from (start + size for start in starts if start >= 0)

    def _match_length(self, place: int) -> int:
        text, answer, length = self._text, self._answer, 0
        longest = min(place, len(answer) - self._anchors[0].length, _NGRAMS[-1])
        while length < longest and text[place - 1 - length] == answer[-1 - length]:
            length += 1
        return length

    def _score_from(self, anchor: _Anchor, place: int, matched: int) -> float:
        """The score if one edit leads from the anchor to the tokens that match before this place."""
        since = len(self._answer) - anchor.length
        start, matched = place - matched, min(matched, since)
        inserted, skipped = since - matched, place - matched - anchor.place
        # An insertion skips nothing, and a replacement about as much as it inserts.
        jump = _DISTANCE * math.log1p(min(abs(skipped), abs(skipped - inserted))) + _BACKWARDS * (skipped < 0)
        # An answer starts again after reasoning, and goes on from where it was after a copy of another part.
        if jump > _RESUME and (not start or any(start <= each.place < place for each in self._anchors)):
            jump = _RESUME
        return anchor.score + _MATCH * matched - _EDIT - math.log1p(inserted) - jump
