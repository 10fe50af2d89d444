"""The host's sampler: from a segment's logits to its rows.

A draw is Gumbel-max, with noise that depends only on the seed, the position and the token id. So the token at
a position is a function of the tokens before it, whether it is decoded alone or verified as a node of a tree.
A seed therefore gives the same text with any proposal. A draft model that uses the same noise also tends to
draw the same token as the target.

The noise comes from Philox4x64-10, a counter-based generator that GPU kernels have too (`tl.philox` in OpenAI's
Triton, given 64-bit counters). So a device can draw the same bits as the host, for any token and in any order:

    key = (seed, 0)
    counter = (token // 8 + 1, position, 0, 0)
    bits = the 32-bit word number token % 8 of the output, with the low half of each 64-bit word first
    noise = -log(-log(1 - u)), where u = (bits + 0.5) / 2**32, kept below 1 in float32
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..api.options import Options
from .runner import NOT_FINITE, Mask, Output, Row, Runner, Segment

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
# The largest noise comes from the smallest u, where 1 - u loses its digits. Only there is the slow log1p used.
_SMALL = 2**-7
Logits = NDArray[np.float32]
_NUCLEUS_GUESS = 256  # The search for the top-p mass sorts this many tokens first, and all only if it must.


class HostRunner(Runner):
    """The base of runners whose logits end up in host memory, and are sampled here."""

    needs_a_row = True  # whether `forward` must be asked for at least one row of each segment

    @abstractmethod
    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        """Return a [logit_rows, vocab_size] array for each segment."""

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        logits = self.forward([with_a_row(segment) for segment in segments] if self.needs_a_row else segments)
        return [Output(sample_rows(segment, rows)) for segment, rows in zip(segments, logits, strict=True)]


def with_a_row(segment: Segment) -> Segment:
    """A prefill chunk before the last wants no rows, but some models cannot compute none."""
    return segment if segment.logit_rows else replace(segment, logit_rows=1)


def sample_rows(segment: Segment, logits: Logits) -> list[Row | None]:
    """Sampling a row can take milliseconds, so nodes off the accepted path are skipped, unless it is a draft's tree."""
    rows: dict[int, Row | None] = {}  # by entry
    is_penalized = segment.logit_rows and segment.options.penalized
    tokens = np.array([*segment.cached[: segment.start], *segment.tokens], int) if is_penalized else None
    for index, entry in enumerate(range(segment.end - segment.logit_rows, segment.end)):
        lineage = segment.lineage(entry)
        if lineage and not segment.candidates and (parent := [segment.tree_start - 1, *lineage][-2]) in rows:
            before = rows[parent]
            if before is None or before.token != segment.tokens[entry - segment.start]:
                rows[entry] = None
                continue
        trunk = min(entry + 1, segment.tree_start)
        context = () if tokens is None else np.concatenate([tokens[:trunk], tokens[list(lineage)]])
        mask = segment.masks[index] if segment.masks else None
        scores = shaped_scores(logits[index], segment.options, context, mask, segment.penalty_start)
        if not segment.options.greedy:
            scores += gumbel_noise(segment.seed, segment.omitted + trunk + len(lineage), len(scores))
        rows[entry] = _row(segment, logits[index], scores)
    return list(rows.values())


def shaped_scores(
    logits: Logits, options: Options, context: ArrayLike, mask: Mask | None, penalty_start: int = 0
) -> Logits:
    """Apply the options in TensorRT-LLM's order: the bias, the temperature, the penalties, the mask, and the cuts."""
    scores = logits
    if options.biases:
        # A draft may lack some of the tokens.
        biases = {token: bias for token, bias in options.biases.items() if token < len(logits)}
        scores = logits.copy()
        scores[list(biases)] += np.array(list(biases.values()), np.float32)
    if options.effective_temperature != 1 or not options.greedy or options.penalized:
        scores = scores / np.float32(options.effective_temperature)
    if options.penalized:
        tokens = np.asarray(context, int)
        seen, _ = _counted(tokens)
        values = scores[seen]
        scores[seen] = np.where(values < 0, values * options.repetition_penalty, values / options.repetition_penalty)
        seen, counts = _counted(tokens[penalty_start:])
        scores[seen] = scores[seen] - options.presence_penalty - options.frequency_penalty * counts.astype(np.float32)
    if mask is not None:
        scores = np.where(mask, scores, np.float32(-np.inf))
    if not options.greedy and (options.top_k or options.nucleus < 1):
        scores[scores < _cutoff(scores, options.top_k, options.nucleus)] = -np.inf
    if not options.greedy and options.min_p:
        scores[scores < scores.max() + np.float32(math.log(options.min_p))] = -np.inf
    return scores


def _counted(tokens: NDArray[np.int_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The different tokens, and how often each occurs. Sorting a long context would take many times as long."""
    counts = np.bincount(tokens)
    return (seen := np.flatnonzero(counts > 0)), counts[seen]


def _cutoff(scores: Logits, top_k: int, nucleus: float) -> float:
    """The lowest score that top-k and then top-p keep."""
    candidates = _largest(scores, top_k) if top_k else scores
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


def _row(segment: Segment, logits: Logits, scores: Logits) -> Row:
    token = int(scores.argmax())  # A NaN wins this.
    if not math.isfinite(scores[token]):
        return Row(NOT_FINITE)
    candidates: list[tuple[int, float]] = []
    logprobs = []
    if segment.candidates:
        weights = scores - scores[token]
        np.exp(weights, out=weights)
        total, best = float(weights.sum()), token
        while len(candidates) < segment.candidates and weights[best]:  # For a few, this is faster than sorting.
            candidates.append((best, float(weights[best]) / total))
            weights[best] = 0
            best = int(weights.argmax())
    if segment.logprobs is not None:
        shifted = logits - logits.max()
        total = math.log(np.exp(shifted).sum(dtype=np.float64))
        logprobs = [(each, float(shifted[each]) - total) for each in (token, *_top(logits, segment.logprobs))]
    return Row(token, candidates, logprobs)


def _top(scores: Logits, count: int) -> list[int]:
    """The ids of the highest scores, from the highest down. Of equal scores, the lowest id comes first."""
    ids = np.flatnonzero(scores >= _largest(scores, max(count, 1)).min())
    return list(ids[np.argsort(-scores[ids], kind="stable")][:count].tolist())


def _largest(scores: Logits, count: int) -> Logits:
    return np.partition(scores, -count)[-count:] if count < len(scores) else scores


def _philox(seed: int, position: int) -> np.random.Philox:
    """numpy adds 1 to the counter before it makes each block."""
    return np.random.Philox(key=int(seed), counter=int(position) << 64)


def random_bits(seed: int, position: int, size: int) -> NDArray[np.uint32]:
    """The bits for tokens 0 to `size` - 1."""
    words = _philox(seed, position).random_raw(-(-size // 2))
    return words.astype("<u8", copy=False).view("<u4")[:size]


@functools.lru_cache(maxsize=16)  # All of a tree's nodes at one position, in the draft and the target, share it.
def gumbel_noise(seed: int, position: int, size: int) -> NDArray[np.float32]:
    """Standard Gumbel noise for tokens 0 to `size` - 1."""
    return _gumbel(random_bits(seed, position, size))


def noise_for(seed: int, position: int, tokens: Sequence[int]) -> list[float]:
    """The same noise for a few tokens, without making a whole vocabulary's."""
    generator, words, block = _philox(seed, position), {}, 0
    for wanted in sorted({token // 8 for token in tokens}):
        words[wanted], block = generator.advance(wanted - block).random_raw(4).tolist(), wanted + 1
    bits = [words[token // 8][token % 8 // 2] >> token % 2 * 32 & 0xFFFFFFFF for token in tokens]
    return list(_gumbel(np.array(bits, np.uint32)).tolist())


def _gumbel(bits: NDArray[np.uint32]) -> NDArray[np.float32]:
    """It works in place, because new arrays are slow to get."""
    noise = bits.astype(np.float32)
    noise += 0.5
    noise *= 2**-32
    small = np.flatnonzero(noise < _SMALL)
    precise = np.log1p(-noise[small])
    np.subtract(1, np.minimum(noise, _BELOW_ONE, out=noise), out=noise)
    np.log(noise, out=noise)
    noise[small] = precise
    np.log(np.negative(noise, out=noise), out=noise)
    np.negative(noise, out=noise).flags.writeable = False
    return noise
