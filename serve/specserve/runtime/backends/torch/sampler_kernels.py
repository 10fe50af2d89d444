"""The kernels of the device's sampler. They do what `engine/sampling.py` does, with the same noise."""

import struct

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ...engine.runner import NOT_FINITE

# A slot's sampling settings are these 32-bit words, and the kernels find each by its number. The last is padding.
SETTINGS = struct.Struct("=Q3i6f3i")
_SEED, _IS_SAMPLED, _IS_PENALIZED, _TOP_K = constexpr(0), constexpr(2), constexpr(3), constexpr(4)
_TOP_P, _TEMPERATURE, _REPETITION, _PRESENCE, _FREQUENCY = (constexpr(word) for word in range(5, 10))
_LOG_MIN_P, _PENALTY_START, _BIASES = (constexpr(word) for word in range(10, 13))
_WORDS = constexpr(SETTINGS.size // 4)

HAS_MASK, WANTS_CONFIDENCE = constexpr(1), constexpr(2)  # a row's flags
_NOT_FINITE = constexpr(NOT_FINITE)
_INFINITY = constexpr(float("inf"))


@triton.jit(do_not_specialize=["capacity"])
def count_context(
    extent: tensor, owners: tensor, lengths: tensor, settings: tensor, history: tensor, capacity: tensor,
    counts: tensor, biases: tensor, offsets: tensor, VOCAB: constexpr, BLOCK: constexpr, MAX_BIASES: constexpr,
) -> None:  # fmt: skip
    """Spread a row's penalties and biases over the vocabulary, if it has any.

    A token's count is how often it came from the penalties' start on, plus a half if it came before that.
    """
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(extent):
        slot = tl.load(owners + row)
        if tl.load(settings + slot * _WORDS + _IS_PENALIZED) != 0:
            for first in range(0, VOCAB, BLOCK):
                tl.store(counts + row * VOCAB + first + lane, 0.0, mask=first + lane < VOCAB)
            tl.debug_barrier()
            length, start = tl.load(lengths + row), tl.load(settings + slot * _WORDS + _PENALTY_START)
            start = tl.minimum(start, length)
            for first in range(0, start, BLOCK):
                token = tl.load(history + slot * capacity + first + lane, mask=first + lane < start, other=0)
                tl.store(counts + row * VOCAB + token, 0.5, mask=first + lane < start)
            tl.debug_barrier()
            for first in range(start, length, BLOCK):
                token = tl.load(history + slot * capacity + first + lane, mask=first + lane < length, other=0)
                tl.atomic_add(counts + row * VOCAB + token, 1.0, mask=first + lane < length, sem="relaxed")
        biased = tl.load(settings + slot * _WORDS + _BIASES)
        if biased != 0:
            for first in range(0, VOCAB, BLOCK):
                tl.store(offsets + row * VOCAB + first + lane, 0.0, mask=first + lane < VOCAB)
            tl.debug_barrier()
            entry = tl.arange(0, MAX_BIASES)
            pairs = biases + (slot * MAX_BIASES + entry) * 2
            tl.store(offsets + row * VOCAB + tl.load(pairs), _number(pairs + 1), mask=entry < biased)


@triton.jit(do_not_specialize=["logit_width"])
def score(
    extent: tensor, owners: tensor, lengths: tensor, settings: tensor, flags: tensor, masks: tensor, mask_width: tensor,
    logits: tensor, logit_width: tensor, scores: tensor, noisy: tensor, VOCAB: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    """Apply the bias, the temperature, the penalties and the mask, and add the noise.

    Until then, `scores` holds the biases and `noisy` the counts.
    """
    row = tl.program_id(0)
    if row < tl.load(extent):
        own = settings + tl.load(owners + row) * _WORDS
        # Eight tokens share a byte of the mask, and a block of random bits.
        group, member = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None], tl.arange(0, 8)[None, :]
        token = group * 8 + member
        place, exists = row * VOCAB + token, token < VOCAB
        values = tl.load(logits + row * logit_width + token, mask=exists, other=0).to(tl.float32)
        if tl.load(own + _BIASES) != 0:
            values += tl.load(scores + place, mask=exists, other=0)
            tl.debug_barrier()
        values = tl.math.div_rn(values, _number(own + _TEMPERATURE))
        if tl.load(own + _IS_PENALIZED) != 0:
            seen, repetition = tl.load(noisy + place, mask=exists, other=0), _number(own + _REPETITION)
            lowered = tl.where(values < 0, values * repetition, tl.math.div_rn(values, repetition))
            values = tl.where(seen > 0, lowered, values)
            charged = values - _number(own + _PRESENCE) - _number(own + _FREQUENCY) * tl.floor(seen)
            values = tl.where(seen >= 1, charged, values)
            tl.debug_barrier()  # No count may be overwritten before every thread has read its own.
        if (tl.load(flags + row) & HAS_MASK) != 0:
            allowed = tl.load(masks + row * mask_width + group, mask=group * 8 < VOCAB, other=0).to(tl.int32)
            values = tl.where(((allowed >> member) & 1) != 0, values, -_INFINITY)
        tl.store(scores + place, values, mask=exists)
        if tl.load(own + _IS_SAMPLED) != 0:
            values += _gumbel_noise(own + _SEED, tl.load(lengths + row), group, member)
        tl.store(noisy + place, values, mask=exists)


@triton.jit
def choose(
    extent: tensor, owners: tensor, settings: tensor, flags: tensor, scores: tensor, noisy: tensor, chosen: tensor,
    confidences: tensor, VOCAB: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Take the best noisy score among the tokens that top-k, top-p and min-p keep. None needs a sort."""
    row = tl.program_id(0)
    if row < tl.load(extent):
        own = settings + tl.load(owners + row) * _WORDS
        scores, noisy = scores + row * VOCAB, noisy + row * VOCAB
        top_k, top_p = tl.load(own + _TOP_K), _number(own + _TOP_P)
        floor, bar = tl.full((), -_INFINITY, tl.float32), tl.full((), -_INFINITY, tl.float32)
        if top_k > 0:
            floor = _kth_largest(scores, top_k, VOCAB, BLOCK)
        token, best, peak = _winner(scores, noisy, floor, bar, VOCAB, BLOCK)
        lowest = tl.maximum(floor, peak + _number(own + _LOG_MIN_P))
        if (lowest > floor) & (token != _NOT_FINITE):
            token, best, peak = _winner(scores, noisy, lowest, bar, VOCAB, BLOCK)
        if (top_p < 1) & (token != _NOT_FINITE):
            whole, above_floor = _mass_above(scores, floor, peak, VOCAB, BLOCK)
            whole += tl.maximum(top_k - above_floor, 0) * tl.exp(floor - peak)  # The k-th may have equals.
            likelier, _ = _mass_above(scores, tl.load(scores + token), peak, VOCAB, BLOCK)
            # If the winner is outside the nucleus, so is every token that is no likelier. The race goes on above it.
            while (likelier > 0) & (likelier >= top_p * whole):
                bar = tl.load(scores + token)
                token, best, peak = _winner(scores, noisy, lowest, bar, VOCAB, BLOCK)
                likelier, _ = _mass_above(scores, tl.load(scores + token), peak, VOCAB, BLOCK)
        tl.store(chosen + tl.load(extent + 1) + row, token)
        if (tl.load(flags + row) & WANTS_CONFIDENCE) != 0:
            lane, shares = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
            for first in range(0, VOCAB, BLOCK):
                value = _block(scores, first + lane, VOCAB)
                share = tl.exp(_block(noisy, first + lane, VOCAB) - best)
                shares += tl.where((value >= lowest) & (value > bar), share, 0.0)
            tl.store(confidences + row, 1 / tl.maximum(tl.sum(shares), 1.0))


@triton.jit
def _number(word: tensor) -> tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _block(row: tensor, token: tensor, VOCAB: constexpr) -> tensor:
    return tl.load(row + token, mask=token < VOCAB, other=-_INFINITY)


@triton.jit
def _gumbel_noise(seed_words: tensor, position: tensor, group: tensor, member: tensor) -> tensor:
    low = tl.load(seed_words).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(seed_words + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    zero = (group * 0).to(tl.uint64)
    first, second, third, fourth = tl.philox(
        high << 32 | low, (group + 1).to(tl.uint64), (group * 0 + position).to(tl.uint64), zero, zero
    )
    word = tl.where(member < 4, tl.where(member < 2, first, second), tl.where(member < 6, third, fourth))
    bits = tl.where(member % 2 == 0, word, word >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The largest noise comes from the smallest numbers, whose digits 1 - u would lose. A series keeps them.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform)))


@triton.jit
def _winner(scores: tensor, noisy: tensor, floor: tensor, bar: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """The token with the best noisy score from `floor` and above `bar`, that score, and the best plain score."""
    lane = tl.arange(0, BLOCK)
    bests, peaks = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.full((BLOCK,), -_INFINITY, tl.float32)
    winners = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        value, contender = _block(scores, first + lane, VOCAB), _block(noisy, first + lane, VOCAB)
        is_better = (value >= floor) & (value > bar) & (contender > bests)
        bests, winners = tl.where(is_better, contender, bests), tl.where(is_better, first + lane, winners)
        peaks = tl.maximum(peaks, tl.where(value == value, value, _INFINITY))  # A NaN counts as infinite.
    best, peak = tl.max(bests), tl.max(peaks)
    token = tl.min(tl.where(bests == best, winners, VOCAB))
    return tl.where((best > -_INFINITY) & (peak < _INFINITY), token, _NOT_FINITE), best, peak


@triton.jit
def _mass_above(scores: tensor, bar: tensor, peak: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """The sum of exp(score - peak) over the scores above `bar`, and how many they are."""
    lane, masses, counts = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        value = _block(scores, first + lane, VOCAB)
        masses += tl.where(value > bar, tl.exp(value - peak), 0.0)
        counts += (value > bar).to(tl.int32)
    return tl.sum(masses), tl.sum(counts)


@triton.jit
def _ordered(bits: tensor) -> tensor:
    """Turn the bits of a float into an integer of the same order, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _kth_largest(scores: tensor, k: tensor, VOCAB: constexpr, BLOCK: constexpr) -> tensor:
    """Bisect the scores as integers, which takes at most 32 passes. Moving each bound to a real score saves most."""
    lane = tl.arange(0, BLOCK)
    low, high = tl.full((), -(2**31) + 1, tl.int32), tl.full((), 2**31 - 1, tl.int32)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # their mean, rounded up, without overflow
        counts, above, below = tl.zeros((BLOCK,), tl.int32), lane * 0 + high, lane * 0 + low
        for first in range(0, VOCAB, BLOCK):
            key = _ordered(_block(scores, first + lane, VOCAB).to(tl.int32, bitcast=True))
            counts += (key >= middle).to(tl.int32)
            above = tl.where(key >= middle, tl.minimum(above, key), above)
            below = tl.where(key < middle, tl.maximum(below, key), below)
        count, least, most = tl.sum(counts), tl.min(above), tl.max(below)
        low = tl.where(count >= k, least, low)
        high = tl.where(count == k, least, tl.where(count < k, most, high))
    return _ordered(low).to(tl.float32, bitcast=True)
