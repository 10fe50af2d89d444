"""A static KV cache with a slot for each sequence, which a transformers model sees as one left-padded batch.

Nothing in it counts tokens. Each pass says where to read and write, so rolling back costs nothing,
and sliding-window layers keep all their positions for the model's own mask to cut.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicLayer

from ...engine.resources import LazyArray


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

    def __init__(self, slots: int, capacity: int) -> None:
        self.buffers: dict[tuple[int, int], Any] = {}  # by layer, and 0 for keys or 1 for values
        self._slots, self._capacity = slots, capacity
        self._lazy: list[LazyArray] = []

    @property
    def bytes_per_token(self) -> int:
        return int(sum(buffer[0, :, 0].nbytes for buffer in self.buffers.values()))

    def buffer(self, key: tuple[int, int], like: Any) -> Any:
        if key not in self.buffers:
            shape = (self._slots, like.shape[1], self._capacity, like.shape[3])
            if like.device.type == "cpu":
                self._lazy.append(LazyArray(shape, np.dtype(f"i{like.element_size()}")))
                self.buffers[key] = torch.from_numpy(self._lazy[-1].array).view(like.dtype)
            else:  # A GPU's cache is allocated in full, so that a lack of memory shows at the start and not under load.
                self.buffers[key] = torch.zeros(shape, dtype=like.dtype, device=like.device)
        return self.buffers[key]

    def write(self, key: tuple[int, int], new: Any, at: Placement) -> Any:
        """Store a pass's [batch, heads, new tokens, head size], and return the whole buffer."""
        buffer = self.buffer(key, new)
        if at.slots is None:
            buffer[at.slot : at.slot + 1, :, at.past : at.past + new.shape[2]] = new
        else:
            buffer[at.slots.to(buffer.device), :, at.writes.to(buffer.device)] = new.transpose(1, 2)
        return buffer

    def copy_prefix(self, source: int, destination: int, length: int) -> None:
        for buffer in self.buffers.values() if length and source != destination else ():
            buffer[destination, :, :length] = buffer[source, :, :length]

    def set_aside(self, slot: int, length: int) -> Callable[[], None]:
        saved = [(part := buffer[slot, :, :length], part.clone()) for buffer in self.buffers.values()]

        def put_back() -> None:
            for part, copy in saved:
                part.copy_(copy)

        return put_back

    def erase(self, slot: int, start: int, end: int) -> None:
        for buffer in self.buffers.values() if start < end else ():
            buffer[slot, :, start:end] = 0

    def release(self, slot: int) -> None:
        for array in self._lazy:
            array.release(slot)

    def as_cache(self, layers: int, placement: Placement) -> Any:
        return Cache(layers=[_Layer(self, index, placement) for index in range(layers)])


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, store: KvStore, index: int, placement: Placement) -> None:
        super().__init__()
        self._store, self._index, self._placement = store, index, placement
        self._length = placement.past
        self.is_initialized = True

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
