"""A head's KV cache. It is paged, so requests share a prefix and a head needs no more room than its target has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....api.heads import HeadShape
from ....engine.runner import Segment, places_of
from ..fast import PAGE


class HeadCache:
    def __init__(self, shape: HeadShape, pages: int, like: Any) -> None:
        # Nothing is read before it is written, and on a CPU the pages take memory only from then on.
        self._pages = like.new_empty(shape.layers, 2, pages, PAGE, shape.kv_heads, shape.head_size)
        self._entries = self._pages.flatten(2, 3)
        self.nbytes: int = self._pages.nbytes

    def on_device(self, array: Any) -> Any:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._pages.device)

    def places(self, segments: Sequence[Segment], entries: Sequence[Any]) -> Any:
        """Where some entries of each segment's sequence lie, one segment after another."""
        found = [places_of(own, segment.pages, PAGE) for segment, own in zip(segments, entries, strict=True)]
        return self.on_device(np.concatenate(found))

    def write(self, layer: int, places: Any, keys: Any, values: Any) -> None:
        self._entries[layer, 0, places], self._entries[layer, 1, places] = keys, values

    def span(self, segments: Sequence[Segment], oldest: Any) -> tuple[Any, Any]:
        """Each sequence's entries from `oldest` to its segment's end, as [segments, longest]: their numbers and places.

        A shorter one goes on counting, but repeats its last place, since a NaN elsewhere would survive a mask.
        """
        ends, oldest = np.array([[segment.end] for segment in segments]), np.maximum(oldest, 1)[:, None]
        entries = oldest + np.arange((ends - oldest).max())
        return entries, self.places(segments, list(np.minimum(entries, ends - 1))).view(entries.shape)

    def read(self, layer: int, places: Any) -> tuple[Any, Any]:
        return self._entries[layer, 0][places], self._entries[layer, 1][places]

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._pages[:, :, list(destinations)] = self._pages[:, :, list(sources)]
