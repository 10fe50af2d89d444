"""From logits to a token, for engines that run in this process.

A draw is Gumbel-max with noise keyed by seed, position and token id. The token at a position is
then a function of the sequence before it, however that position was reached: alone, or as one row
of a verification. So a seed gives the same text at every draft length, and a draft that shares the
noise tends to make the target's own choice.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .errors import ServerError
from .interfaces import TokenRequest

Logits = NDArray[np.float32]

_NUCLEUS_GUESS = 256  # tokens sorted at first in search of the top-p mass


class Sampler:
    """One request's sequence as one model sees it, and the rule for its next token."""

    def __init__(self, request: TokenRequest, vocab_size: int) -> None:
        self.tokens: list[int] = []
        self._request = request
        self._options = request.options
        self._end_ids = [token for token in request.end_ids if token < vocab_size]
        self._counts = np.zeros(vocab_size, np.float32) if request.options.penalized else None

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens.extend(tokens)
        if self._counts is not None:
            np.add.at(self._counts, list(tokens), 1)

    def choose(self, logits: Logits, pending: Sequence[int] = ()) -> int:
        """The token that follows the sequence and the `pending` tokens after it."""
        return _best(self._scores(logits, pending))

    def choose_with_confidence(self, logits: Logits, pending: Sequence[int] = ()) -> tuple[int, float]:
        """The same token, and by how much it won: its softmax share of the final scores."""
        scores = self._scores(logits, pending)
        token = _best(scores)
        return token, float(1 / np.exp(scores - scores[token]).sum())

    def _scores(self, logits: Logits, pending: Sequence[int]) -> Logits:
        position = len(self.tokens) + len(pending)
        greedy = self._options.greedy
        # TensorRT-LLM's order: temperature, then the penalties, then top-k and top-p.
        scores = logits / np.float32(self._options.divisor)
        if self._counts is not None:
            self._penalize(scores, self._counts, pending)
        if position < self._request.min_length:
            scores[self._end_ids] = -np.inf
        if not greedy:
            scores[scores < self._cutoff(scores)] = -np.inf
            scores += gumbel_noise(self._request.seed, position, len(scores))
        return scores

    def _penalize(self, scores: Logits, counts: Logits, pending: Sequence[int]) -> None:
        options = self._options
        if pending:
            counts = counts.copy()
            np.add.at(counts, list(pending), 1)
        seen = np.flatnonzero(counts[: len(scores)] > 0)
        values = scores[seen]
        values = np.where(values < 0, values * options.repetition_penalty, values / options.repetition_penalty)
        scores[seen] = values - options.presence_penalty - options.frequency_penalty * counts[seen]

    def _cutoff(self, scores: Logits) -> float:
        """The lowest score that top-k and then top-p keep."""
        top_k, nucleus = self._options.top_k, self._options.nucleus
        candidates = _largest(scores, top_k) if 0 < top_k < len(scores) else scores
        if nucleus >= 1:
            return float(candidates.min())
        peak = candidates.max()
        wanted = nucleus * np.exp(candidates - peak).sum(dtype=np.float64)
        for size in (_NUCLEUS_GUESS, len(candidates)):
            ranked = np.sort(_largest(candidates, size))[::-1]
            last = int(np.searchsorted(np.exp(ranked - peak).cumsum(dtype=np.float64), wanted))
            if last < len(ranked):
                return float(ranked[last])
        return float(ranked[-1])


def gumbel_noise(seed: int, position: int, size: int) -> Logits:
    """Standard Gumbel noise whose first entries do not depend on `size`."""
    generator = np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(position,))))
    exponential = generator.standard_exponential(size).astype(np.float32)
    noise: Logits = -np.log(np.maximum(exponential, np.float32(1e-30)))
    return noise


def _best(scores: Logits) -> int:
    token = int(scores.argmax())  # a NaN wins it
    if not math.isfinite(scores[token]):
        raise ServerError("The model's logits are not finite. Check its weights, or use bfloat16 or float32.")
    return token


def _largest(scores: Logits, count: int) -> Logits:
    return np.partition(scores, -count)[-count:] if count < len(scores) else scores
