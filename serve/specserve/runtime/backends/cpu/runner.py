"""The `cpu` backend's runner: one call into the kernels for each pass."""

from collections.abc import Sequence
from ctypes import Array, c_int32
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ...engine.resources import cache_address_space, thread_count
from ...engine.runner import Segment, pages_for
from ...engine.sampling import HostRunner, Logits
from . import compiler, library
from .library import MAX_NODES, MAX_THREADS, PAGE, PANEL, buffer_of
from .model import LoadedModel
from .stored import blaming_damage, read_engine


class CpuRunner(HostRunner):
    max_branches = MAX_NODES
    needs_a_row = False
    page_size = PAGE

    def __init__(self, folder: Path, max_seq_len: int, slots: int) -> None:
        self.max_seq_len, self.slots = max_seq_len, slots
        self._library = library.load_library(folder.parent / compiler.FOLDER)
        self.instruction_set = self._library.chosen_instruction_set()
        self.threads = min(thread_count(), MAX_THREADS)
        with blaming_damage(folder):
            shape, tensors = read_engine(folder)
            self._model = LoadedModel(self._library, shape, tensors, max_seq_len)
            self.vocab_size = shape.vocab_size
            self.kv_bytes_per_token = 2 * len(shape.windows) * shape.kv_heads * shape.head_size * 2
            reservable = cache_address_space() // max(self.kv_bytes_per_token * PAGE, 1)
            self.pages = max(1, min(slots * pages_for(max_seq_len + MAX_NODES, PAGE), reservable))
            self._model.reserve_cache(self.pages)
            self.forward([Segment(0, 0, [0], 0)])  # The kernels check every size in each pass.

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        tokens = [token for segment in segments for token in segment.tokens]
        embeddings = self._model.embeddings.rows(tokens)
        edges = list(accumulate((segment.logit_rows for segment in segments), initial=0))
        logits = np.empty((edges[-1], -(-self.vocab_size // PANEL) * PANEL), np.float32)
        parents = [_integers(segment.parents) for segment in segments]
        pages = [_integers(each.table(PAGE)) for each in segments]
        described = (library.Segment * len(segments))()
        for i, each in enumerate(segments):
            sizes = each.start, len(each.tokens), each.logit_rows
            described[i] = library.Segment(*sizes, buffer_of(parents[i]), buffer_of(pages[i]))
        buffers = buffer_of(described), buffer_of(embeddings), buffer_of(logits)
        self._library.forward(self._model.struct, *buffers, self.instruction_set.encode(), self.threads)
        return [logits[first:last, : self.vocab_size] for first, last in pairwise(edges)]

    def keep(self, pages: Sequence[int], start: int, entries: Sequence[int]) -> None:
        table, path = _integers(pages), _integers(entries)
        self._library.keep(self._model.struct, library.Segment(start=start, pages=buffer_of(table)), buffer_of(path))

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for cache in self._model.kv:
            cache.array[list(destinations)] = cache.array[list(sources)]


def _integers(values: Sequence[int]) -> "Array[c_int32]":
    return (c_int32 * len(values))(*values)
