"""Kernels for rope and for attention over a paged KV cache.

A tile of keys is always one page, and page n always goes to split n % SPLITS. So a token's sums run in the same order
whether it is prefilled, decoded or verified. A key that the token must not see adds an exact zero.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from . import PAGE, QUERY_ROWS, SPLITS
from .layout import Layout

NO_WINDOW = 2**30
_ROTATED_HEADS, _MERGED_HEADS = 8, 4  # of one token, in one program


@dataclass(frozen=True)
class AttentionLayer:
    window: int
    head_gains: Any = None  # [queries and keys, head size]; Qwen3 norms each head


class Attention:
    def __init__(self, heads: int, kv_heads: int, rotary: Any, epsilon: float, max_rows: int) -> None:
        """`rotary` holds each position's cosines and then its sines, for half of a head."""
        size = rotary.shape[1]
        self._shape, self._rotary, self._epsilon = (heads, kv_heads, size), rotary, epsilon
        self._sums = rotary.new_zeros(max_rows, heads, SPLITS, size, dtype=torch.float32)
        self._peaks, self._masses = (self._sums.new_zeros(max_rows, heads, SPLITS) for _ in range(2))

    def __call__(self, layer: AttentionLayer, cache: Any, layout: Layout, projected: Any, out: Any) -> None:
        """Store the keys and values in `projected`, whose rows are queries, keys and values, and then attend.

        `cache` is [keys and values, pages, KV heads, PAGE, head size].
        """
        (heads, kv_heads, size), rows, (keys, values) = self._shape, len(projected), cache
        pages = keys, values, layout.tables, layout.tables.stride(0), layout.slots, layout.positions
        partial = self._sums, self._peaks, self._masses
        _rotate_and_store[rows, triton.cdiv(heads + 2 * kv_heads, _ROTATED_HEADS)](
            *(projected, layout.rows, *pages, self._rotary, layer.head_gains, self._epsilon),
            *(*self._shape, PAGE, _ROTATED_HEADS),
        )
        _attend[layout.most_pieces(rows), kv_heads, min(SPLITS, layout.tables.shape[1])](
            *(projected, layout.pieces, layout.first_rows, layout.row_counts, *pages, *partial, layer.window),
            *(size**-0.5 * math.log2(math.e), *self._shape, PAGE, SPLITS, QUERY_ROWS),
            num_stages=2,
        )
        _merge_splits[rows, triton.cdiv(heads, _MERGED_HEADS)](
            *(layout.rows, layout.positions, *partial, out, layer.window, heads, size, PAGE, SPLITS, _MERGED_HEADS)
        )


@triton.jit
def _rotate_and_store(
    projected: tensor, rows: tensor, keys: tensor, values: tensor, tables: tensor, table_width: tensor, slots: tensor,
    positions: tensor, rotary: tensor, head_gains: tensor, epsilon: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, PAGE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(rows):
        head, lane = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, SIZE // 2)[None, :]
        is_query, is_value, exists = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
        own = projected + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + lane
        plain_low = tl.load(own, mask=exists, other=0).to(tl.float32)
        plain_high = tl.load(own + SIZE // 2, mask=exists, other=0).to(tl.float32)
        low, high = plain_low, plain_high
        if head_gains is not None:
            gains = head_gains + tl.where(is_query, 0, SIZE) + lane
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + epsilon)[:, None]
            low *= inverse * tl.load(gains).to(tl.float32)
            high *= inverse * tl.load(gains + SIZE // 2).to(tl.float32)
        position = tl.load(positions + row)
        cosine, sine = tl.load(rotary + position * SIZE + lane), tl.load(rotary + position * SIZE + SIZE // 2 + lane)
        low, high = low * cosine - high * sine, high * cosine + low * sine

        page = tl.load(tables + tl.load(slots + row) * table_width + position // PAGE).to(tl.int64)
        entry = ((page * KV_HEADS + head % KV_HEADS) * PAGE + position % PAGE) * SIZE + lane
        is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
        tl.debug_barrier()  # Queries are rotated in place, and with a small head several threads read each number.
        tl.store(own, low, mask=is_query)
        tl.store(own + SIZE // 2, high, mask=is_query)
        tl.store(keys + entry, low, mask=is_key)
        tl.store(keys + entry + SIZE // 2, high, mask=is_key)
        tl.store(values + entry, plain_low, mask=is_value & exists)
        tl.store(values + entry + SIZE // 2, plain_high, mask=is_value & exists)


@triton.jit(do_not_specialize=["window"])
def _attend(
    projected: tensor, pieces: tensor, first_rows: tensor, row_counts: tensor, keys: tensor, values: tensor,
    tables: tensor, table_width: tensor, slots: tensor, positions: tensor, sums: tensor, peaks: tensor, masses: tensor,
    window: tensor, scale: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, PAGE: constexpr, SPLITS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One piece's queries for one KV head, over one split's pages. The softmax is online, and in base 2."""
    piece, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if piece < tl.load(pieces):
        first_row, count = tl.load(first_rows + piece), tl.load(row_counts + piece)
        start = tl.load(positions + first_row)
        oldest = tl.maximum(start - window + 1, 0) // PAGE
        first_page = oldest + (split + SPLITS - oldest % SPLITS) % SPLITS
        if first_page * PAGE < start + count:
            column = tl.arange(0, BLOCK) // (HEADS // KV_HEADS)
            head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, BLOCK) % (HEADS // KV_HEADS)
            row, is_real, lane = first_row + column, column < count, tl.arange(0, SIZE)[None, :]
            own = projected + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + lane
            queries = tl.load(own, mask=is_real[:, None], other=0)
            table = tables + tl.load(slots + first_row) * table_width
            peak = tl.full((BLOCK,), -1e30, tl.float32)  # It is finite, because a token may see no key of a page.
            mass, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
            for number in range(first_page, tl.cdiv(start + count, PAGE), SPLITS):
                key = number * PAGE + tl.arange(0, PAGE)
                page = tl.load(table + number).to(tl.int64)
                entry = ((page * KV_HEADS + kv_head) * PAGE + tl.arange(0, PAGE)[:, None]) * SIZE + lane
                age = (start + column)[:, None] - key[None, :]
                scores = tl.dot(queries, tl.trans(tl.load(keys + entry))) * scale
                scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                peak, mass = higher, mass * fading + tl.sum(weights, 1)
                # The rest of the page is from an earlier request, and a NaN there would survive a weight of zero.
                stored = tl.load(values + entry, mask=(key < start + count)[:, None], other=0)
                total = tl.dot(weights.to(stored.dtype), stored, total * fading[:, None])
            place = (row * HEADS + head) * SPLITS + split
            tl.store(sums + place[:, None] * SIZE + lane, total, mask=is_real[:, None])
            tl.store(peaks + place, peak, mask=is_real)
            tl.store(masses + place, mass, mask=is_real)


@triton.jit(do_not_specialize=["window"])
def _merge_splits(
    rows: tensor, positions: tensor, sums: tensor, peaks: tensor, masses: tensor, out: tensor, window: tensor,
    HEADS: constexpr, SIZE: constexpr, PAGE: constexpr, SPLITS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(rows):
        head, split = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, SPLITS)[None, :]
        position, lane = tl.load(positions + row), tl.arange(0, SIZE)
        oldest = tl.maximum(position - window + 1, 0) // PAGE
        # A split that has none of this token's pages holds what an earlier pass left.
        is_used = (head < HEADS) & ((oldest + (split + SPLITS - oldest % SPLITS) % SPLITS) * PAGE <= position)
        place = (row * HEADS + head) * SPLITS + split
        peak = tl.load(peaks + place, mask=is_used, other=-1e30)
        shares = tl.exp2(peak - tl.max(peak, 1)[:, None])
        mass = tl.sum(shares * tl.load(masses + place, mask=is_used, other=0), 1)[:, None]
        parts = tl.load(sums + place[:, :, None] * SIZE + lane[None, None, :], mask=is_used[:, :, None], other=0)
        merged = tl.sum(parts * shares[:, :, None], 1) / tl.where(head < HEADS, mass, 1.0)
        tl.store(out + (row * HEADS + head) * SIZE + lane[None, :], merged, mask=head < HEADS)
