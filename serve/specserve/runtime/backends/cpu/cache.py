"""The memory in which a model keeps its sequences. It takes only address space until it is written."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...engine.resources import LazyArray, cache_address_space
from ...engine.runner import MAX_TENTATIVE, SAVED_STATES_PER_SLOT, pages_for, places_of
from .library import MAX_NODES, PAGE, Layer, buffer_of, padded
from .model import LoadedModel


class Cache:
    """Pages hold the keys and values of attention, and the hidden states for a head. Slots hold recurrent states."""

    def __init__(self, model: LoadedModel, slots: int, max_seq_len: int, taps: Sequence[int]) -> None:
        shapes, hidden = model.shape.layers, model.shape.hidden_size
        kv = {index: (each.kv_heads, 2, PAGE * each.head_size) for index, each in enumerate(shapes) if each.has_kv}
        self.bytes_per_token = int(2 * sum(map(np.prod, kv.values())) // PAGE + 4 * hidden * len(taps))
        reservable = cache_address_space() // max(self.bytes_per_token * PAGE, 1)
        self.pages = max(1, min(slots * pages_for(max_seq_len + MAX_NODES, PAGE), reservable))
        model.struct.pages, model.struct.slots = self.pages, slots

        self._kv = {index: LazyArray((self.pages, *size), np.float16).array for index, size in kv.items()}
        self._taps = {tap: LazyArray((self.pages, PAGE, hidden)).array for tap in taps}
        self._states: list[tuple[NDArray[np.float32], NDArray[np.float32]]] = []  # the slots', and the saved ones
        for index, (shape, layer) in enumerate(zip(shapes, model.layers, strict=True)):
            if shape.mixer == "attention":
                layer.kv = buffer_of(self._kv[index if shape.kv_from is None else shape.kv_from])
            else:
                self._add_states(layer, slots, shape.mixed_size * shape.head_size * (shape.mixer == "delta_rule"))
        for tap, states in self._taps.items():
            (model.layers[tap] if tap != len(shapes) else model.struct).tap = buffer_of(states)
        self.state_bytes = sum(saved[0].nbytes for _, saved in self._states)

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for pages in (*self._kv.values(), *self._taps.values()):
            pages[list(destinations)] = pages[list(sources)]

    def save_state(self, slot: int, place: int) -> None:
        for running, saved in self._states:
            saved[place] = running[slot, : saved.shape[1]]

    def load_state(self, slot: int, place: int) -> None:
        for running, saved in self._states:
            running[slot, : saved.shape[1]] = saved[place]

    def hidden_states(self, taps: Sequence[int], pages: Sequence[int], start: int, end: int) -> NDArray[np.float32]:
        """[tokens, taps, width]"""
        places = np.divmod(places_of(np.arange(start, end), pages, PAGE), PAGE)
        return np.stack([self._taps[tap][places] for tap in taps], axis=1)

    def _add_states(self, layer: Layer, slots: int, matrices: int) -> None:
        """As `kernels/internal.h` lays a state out. What it has absorbed comes first, and only that is saved."""
        note = padded(layer.qkv.outputs) + padded(layer.rates.outputs)
        absorbed = matrices + (layer.conv_width - 1) * note
        running = LazyArray((slots, absorbed + MAX_TENTATIVE * note)).array
        self._states.append((running, LazyArray((SAVED_STATES_PER_SLOT * slots, max(absorbed, 1))).array))
        layer.states = buffer_of(running)
