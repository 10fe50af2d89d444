"""Where each token of a pass goes. The host lists the pass's pieces, and the device works out the rest.

A pass is one flat list of rows, with no padding between sequences. A piece is as many consecutive tokens of one
sequence as fill a tile of attention. So a prompt is only a longer run of pieces, and prefill needs no kernels of its
own. A pass may be repeated in steps: each sequence then goes on from the token that the step before chose for it.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....engine.runner import Segment
from ..device import Device
from ..sampler import SampledRows
from . import MAX_LOGIT_ROWS

MAX_STEPS = 32  # the most that a recipe may draft
_FIELDS = 5  # of a piece: its slot, start, tokens, logit rows and steps


class Layout:
    def __init__(
        self, device: Device, slots: int, max_seq_len: int, table_width: int, piece_tokens: int, max_rows: int
    ) -> None:
        self._slots, self._piece_tokens = slots, piece_tokens
        most = self.most_pieces(max_rows)
        self._plan = device.mirror(header=(2,), pieces=(most * _FIELDS,), tokens=(max_rows,))
        self._tables, self._tables_changed = device.mirror(pages=(slots, table_width)), False
        self.tables = self._tables.on_device["pages"]
        self.history = device.integers(slots, max_seq_len)  # each slot's tokens
        self.results = device.mirror(chosen=(1 + MAX_STEPS, MAX_LOGIT_ROWS))  # by step and logit row
        self.chosen = self.results.on_device["chosen"]
        self._earlier_steps, self._later_steps = self.chosen[:-1], self.chosen[1:]

        # `place` fills these. The first two are counts, and then come arrays by piece, by row and by logit row.
        self.pieces, self.rows = device.integers(1), device.integers(1)
        self.first_rows, self.row_counts = device.integers(most), device.integers(most)
        self.slots, self.positions = device.integers(max_rows), device.integers(max_rows)
        self.sources, owners, lengths = (device.integers(MAX_LOGIT_ROWS) for _ in range(3))
        self.sampled = SampledRows(device.integers(2), owners, lengths, self.history, self.chosen)

    def most_pieces(self, rows: int) -> int:
        return min(rows, self._slots + rows // self._piece_tokens)

    def set_pages(self, slot: int, pages: Sequence[int]) -> None:
        row = self._tables.on_host["pages"][slot]
        row[: len(pages)] = pages[: len(row)]
        self._tables_changed = True

    def take_drafted(self, draft: "Layout") -> None:
        """A target's pass has one step, so the places of later steps are free to hold what a draft chose."""
        self._later_steps.copy_(draft._earlier_steps, non_blocking=True)

    def send(self, segments: Sequence[Segment], tokens: Sequence[int], steps: Sequence[int]) -> None:
        """Start copying a pass to the device. Segments with more steps must come first.

        `tokens` are those of all the segments. A negative one, -1 - n, stands for number n of the flattened `chosen`.
        """
        pieces: list[int] = []
        most = self._piece_tokens
        for segment, repeats in zip(segments, steps, strict=True):
            start, count, wanted = segment.start, len(segment.tokens), segment.logit_rows
            while count > most:
                start, count = start + most, count - most
                pieces += segment.slot, start - most, most, max(0, wanted - count), 1
                wanted = min(wanted, count)
            pieces += segment.slot, start, count, wanted, repeats
        plan = self._plan.on_host
        plan["header"][:] = len(pieces) // _FIELDS, 0
        plan["pieces"][: len(pieces)] = pieces
        plan["tokens"][: len(tokens)] = tokens
        self._plan.send()
        if self._tables_changed:
            self._tables.send()
            self._tables_changed = False

    def place(self, table: Any, state: Any) -> None:
        """Lay out the next step, and start each row of `state` from its token's row of the embedding table."""
        (vocab_size, width), sampled, capacity = table.shape, self.sampled, self.history.shape[1]
        _place[(1,)](
            *(*self._plan.on_device.values(), self.chosen, self.history, capacity, vocab_size),
            *(self.pieces, self.first_rows, self.row_counts, self.rows, self.slots, self.positions),
            *(sampled.extent, self.sources, sampled.owners, sampled.lengths),
            *(_FIELDS, MAX_LOGIT_ROWS, triton.next_power_of_2(len(self.first_rows))),
        )
        _embed[(len(state),)](
            *(self.rows, self.slots, self.positions, self.history, capacity, table, state),
            *(width, triton.next_power_of_2(width)),
        )

    def store(self, state: Any, pages: Any, tap: int) -> None:
        """Keep each row of `state` at its token's place in `pages`, which is [pages, page size, taps, width]."""
        _, page_size, taps, width = pages.shape
        _store[(len(state),)](
            *(self.rows, self.slots, self.positions, self.tables, self.tables.stride(0), state, pages, tap),
            *(page_size, taps, width, triton.next_power_of_2(width)),
        )


@triton.jit
def _place(
    header: tensor, given: tensor, tokens: tensor, chosen: tensor, history: tensor, capacity: tensor, vocab: tensor,
    pieces: tensor, first_rows: tensor, row_counts: tensor, rows: tensor, slots: tensor, positions: tensor,
    extent: tensor, sources: tensor, owners: tensor, lengths: tensor,
    FIELDS: constexpr, LOGIT_ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    fields, step = given + tl.arange(0, BLOCK) * FIELDS, tl.load(header + 1)
    exists = tl.arange(0, BLOCK) < tl.load(header)
    slot, start = tl.load(fields, mask=exists, other=0), tl.load(fields + 1, mask=exists, other=0)
    count, wanted = tl.load(fields + 2, mask=exists, other=0), tl.load(fields + 3, mask=exists, other=0)
    is_active = (step < tl.load(fields + 4, mask=exists, other=0)).to(tl.int32)
    if step > 0:
        start += count + step - 1
        count, wanted = is_active, is_active
    piece = tl.cumsum(is_active, 0) - 1
    first_row, first_logit_row = tl.cumsum(count, 0) - count, tl.cumsum(wanted, 0) - wanted
    tl.store(first_rows + piece, first_row, mask=count > 0)
    tl.store(row_counts + piece, count, mask=count > 0)

    for column in range(tl.max(count)):
        row, is_row = first_row + column, column < count
        # The segments with the most steps come first, so each keeps its logit row from step to step.
        token = tl.where(step > 0, -1 - (step - 1) * LOGIT_ROWS - row, tl.load(tokens + row, mask=is_row, other=0))
        token = tl.where(token < 0, tl.load(chosen - 1 - token, mask=is_row & (token < 0), other=0), token)
        # A draft may choose an id that this model lacks, or fail to choose. The host discards what follows that.
        token = tl.minimum(tl.maximum(token, 0), vocab - 1)
        tl.store(history + slot * capacity + start + column, token, mask=is_row)
        tl.store(slots + row, slot, mask=is_row)
        tl.store(positions + row, start + column, mask=is_row)
        logit_row = first_logit_row + column - (count - wanted)
        is_wanted = is_row & (logit_row >= first_logit_row)
        tl.store(sources + logit_row, row, mask=is_wanted)
        tl.store(owners + logit_row, slot, mask=is_wanted)
        tl.store(lengths + logit_row, start + column + 1, mask=is_wanted)

    tl.store(pieces, tl.sum(is_active))
    tl.store(rows, tl.sum(count))
    tl.store(extent, tl.sum(wanted))
    tl.store(extent + 1, step * LOGIT_ROWS)
    tl.debug_barrier()  # Every thread must have read the step before one of them changes it.
    tl.store(header + 1, step + 1)


@triton.jit
def _embed(
    rows: tensor, slots: tensor, positions: tensor, history: tensor, capacity: tensor, table: tensor, state: tensor,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(rows):
        token = tl.load(history + tl.load(slots + row) * capacity + tl.load(positions + row)).to(tl.int64)
        embedding = tl.load(table + token * WIDTH + lane, mask=lane < WIDTH, other=0)
        tl.store(state + row * WIDTH + lane, embedding.to(tl.float32), mask=lane < WIDTH)


@triton.jit(do_not_specialize=["tap"])
def _store(
    rows: tensor, slots: tensor, positions: tensor, tables: tensor, table_width: tensor, state: tensor, pages: tensor,
    tap: tensor, PAGE: constexpr, TAPS: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(rows):
        position = tl.load(positions + row)
        page = tl.load(tables + tl.load(slots + row) * table_width + position // PAGE).to(tl.int64)
        values = tl.load(state + row * WIDTH + lane, mask=lane < WIDTH, other=0)
        tl.store(pages + ((page * PAGE + position % PAGE) * TAPS + tap) * WIDTH + lane, values, mask=lane < WIDTH)
