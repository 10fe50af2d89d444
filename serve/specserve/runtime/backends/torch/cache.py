"""The transformers runner's KV cache, which a model sees as one left-padded batch.

transformers cannot read pages, so the memory is a row for each slot, in which a running sequence's pages lie side by
side. Every place in a row may hold any page. Before a pass, the pages of its sequences are moved into their rows, and
the cached pages that were there move to other places. So the prefix cache fills whatever the running requests leave.

Nothing here counts tokens. Each pass says where to read and write, so rolling back costs nothing, and sliding-window
layers keep all their positions for the model's own mask to cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from ...engine.resources import LazyArray
from ...engine.runner import pages_for, places_of

PAGE = 32  # tokens
_NONE, _NOTHING = -1, torch.empty(0)
_MOVED_AT_ONCE = 32  # pages. A move goes through a temporary copy, which must be small enough not to run out of memory.


@dataclass
class Placement:
    """Where a pass reads and writes the KV cache.

    A single sequence uses only `slot`. A batch with `owners` reads the slots from `slot` on where they lie, through
    `attention.py`. Any other batch reads a copy of its sequences.
    """

    past: int  # columns before the new ones
    slot: int = 0
    slots: Any = None  # [batch, 1]
    writes: Any = None  # [batch, new]
    reads: Any = None  # [batch, past + new]
    owners: Any = None  # [slots read]: the row of the batch that is in each; an idle slot is given any row
    columns: Any = None  # [slots read, positions read]: each one's column in the batch, or past + new if it has none
    masks: list[tuple[Any, Any]] = field(default_factory=list)  # the model's, each with its form for the slots


class KvStore:
    """Buffers of [slots, heads, capacity, head size], each made when its layer first writes."""

    def __init__(self, slots: int, width: int) -> None:
        """`width` is the number of pages in a row."""
        self.buffers: dict[tuple[int, int], Any] = {}  # by layer, and 0 for keys or 1 for values
        self.padding = width * PAGE  # the position after the last page, where the padding of a batch is written
        self._slots, self._width = slots, width
        self._lazy: list[LazyArray] = []
        self._place_of, self._page_at = np.full(slots * width, _NONE), np.full(slots * width, _NONE)

    @property
    def bytes_per_token(self) -> int:
        return int(sum(buffer[0, :, 0].nbytes for buffer in self.buffers.values()))

    def buffer(self, key: tuple[int, int], like: Any) -> Any:
        if key not in self.buffers:
            _, heads, _, size = like.shape
            if like.device.type == "cpu":  # A whole page of padding keeps the rows aligned with the system's pages.
                shape = self._slots, heads, self.padding + PAGE, size
                self._lazy.append(LazyArray(shape, np.dtype(f"i{like.element_size()}")))
                self.buffers[key] = torch.from_numpy(self._lazy[-1].array).view(like.dtype)
            else:  # A GPU's cache is allocated in full, so that a lack of memory shows at the start and not under load.
                self.buffers[key] = like.new_zeros(self._slots, heads, self.padding + 1, size)
        return self.buffers[key]

    def write(self, key: tuple[int, int], new: Any, at: Placement) -> Any:
        """Store a pass's [batch, heads, new tokens, head size], and return the whole buffer."""
        buffer = self.buffer(key, new)
        if at.slots is None:
            buffer[at.slot : at.slot + 1, :, at.past : at.past + new.shape[2]] = new
        else:
            buffer[at.slots.to(buffer.device), :, at.writes.to(buffer.device)] = new.transpose(1, 2)
        return buffer

    def read(self, key: tuple[int, int], pages: Sequence[int], start: int, end: int) -> Any:
        """Some entries of a sequence, wherever its pages lie, as [tokens, heads, head size]."""
        places = places_of(np.arange(start, end), self._place_of[list(pages[: pages_for(end, PAGE)])].tolist(), PAGE)
        rows, positions = (torch.from_numpy(each) for each in np.divmod(places, self.padding))
        return self.buffers[key][rows, :, positions]

    def arrange(self, slot: int, pages: Sequence[int]) -> None:
        """Move a sequence's pages to the start of its slot's row. In most passes they are there already."""
        wanted = slot * self._width + np.arange(len(pages))
        while len(misplaced := np.flatnonzero(self._place_of[list(pages)] != wanted)):
            self._move({pages[index]: wanted[index] for index in misplaced[:_MOVED_AT_ONCE]})

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for page in destinations:
            if self._place_of[page] == _NONE:
                self._put(page, self._empty_place())
        for first in range(0, len(sources), _MOVED_AT_ONCE):
            self._copy(
                *(self._place_of[list(each[first : first + _MOVED_AT_ONCE])] for each in (sources, destinations))
            )

    def as_layers(self, count: int, placement: Placement) -> list[Any]:
        """The layers of transformers' cache for one pass."""
        return [_Layer(self, index, placement) for index in range(count)]

    def _move(self, places: dict[int, int]) -> None:
        """Give each page its place. A page that was there goes to the place that this one left, or to an empty one."""
        origins: dict[int, int] = {}  # for each page that moves, where its contents are
        for page, place in places.items():
            left, displaced = self._place_of[page], self._page_at[place]
            if left == place:
                continue
            origins.setdefault(page, left)
            self._put(page, place)
            if left != _NONE:
                self._page_at[left] = _NONE
            if displaced != _NONE:
                origins.setdefault(displaced, place)
                self._put(displaced, self._empty_place() if left == _NONE else left)
        if moved := {page: origin for page, origin in origins.items() if origin != _NONE}:
            self._copy(list(moved.values()), self._place_of[list(moved)])
            for place in moved.values():
                if self._page_at[place] == _NONE:
                    self._discard(place)

    def _put(self, page: int, place: int) -> None:
        self._place_of[page], self._page_at[place] = place, page

    def _empty_place(self) -> int:
        """The last one, which a running sequence is the least likely to need."""
        return int(np.flatnonzero(self._page_at == _NONE)[-1])

    def _copy(self, sources: Any, destinations: Any) -> None:
        """All the sources are read before any destination is written, so two places may swap their contents."""
        rows, columns = torch.from_numpy(np.array(np.divmod([sources, destinations], self._width)))
        for buffer in self.buffers.values():
            pages = buffer[:, :, : self.padding].unflatten(2, (self._width, PAGE))
            pages[rows[1], :, columns[1]] = pages[rows[0], :, columns[0]]

    def _discard(self, place: int) -> None:
        """On a CPU only the places that hold a page take memory, which keeps the cache within its budget."""
        row, column = divmod(int(place), self._width)
        for lazy in self._lazy:
            row_bytes, head_bytes, token_bytes, _ = lazy.array.strides
            for head in range(lazy.array.shape[1]):
                lazy.discard(row * row_bytes + head * head_bytes + column * PAGE * token_bytes, PAGE * token_bytes)


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, store: KvStore, index: int, placement: Placement) -> None:
        super().__init__()
        self._store, self._index, self._placement = store, index, placement
        self._length = placement.past
        self.is_initialized = True
        self.keys = self.values = _NOTHING  # Llama 3.2 Vision looks here for an image's keys.

    def get_seq_length(self, *_: object) -> int:
        return self._length

    def update(self, key_states: Any, value_states: Any, *_: object, **__: object) -> tuple[Any, Any]:
        # These are not stored on the layer. They may be copies, and keeping every layer's would double the cache.
        self._length = self._placement.past + key_states.shape[2]
        return self._exchange(0, key_states), self._exchange(1, value_states)

    def _exchange(self, kind: int, new: Any) -> Any:
        at = self._placement
        buffer = self._store.write((self._index, kind), new, at)
        if at.slots is None:
            return buffer[at.slot : at.slot + 1, :, : at.past + new.shape[2]]
        if at.owners is not None:
            return buffer[at.slot : at.slot + len(at.owners), :, : at.columns.shape[1]]
        return buffer[at.slots.to(buffer.device), :, at.reads.to(buffer.device)].transpose(1, 2)
