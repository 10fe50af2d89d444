"""The `cpu` backend's runner: one call into the kernels for each pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Array, c_int32
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...engine.resources import cache_address_space, thread_count
from ...engine.runner import Segment, pages_for
from ...engine.sampling import HostRunner, Logits
from . import compiler, library
from .library import MAX_NODES, MAX_THREADS, PAGE, PANEL, buffer_of
from .model import LoadedModel
from .stored import blaming_damage, read_engine

# A draft would take longer to read all of a long prompt than it saves, and prompt lookup covers what it leaves out. It
# reads as many tokens as it can with so many multiplications, which take a few hundredths of a second.
_DRAFT_PREFILL, _LEAST_DRAFT_CONTEXT = 16 * 10**9, 128


class CpuRunner(HostRunner):
    max_branches = MAX_NODES
    needs_a_row = False
    page_size = PAGE

    def __init__(self, folder: Path, max_seq_len: int, slots: int, kernels: Path | None = None) -> None:
        """In a repository, the `kernels` are beside the engine."""
        self.max_seq_len, self.slots = max_seq_len, slots
        self._library = library.load_library(kernels or folder.parent / compiler.FOLDER)
        self.instruction_set = self._library.chosen_instruction_set()
        self.threads = min(thread_count(), MAX_THREADS)
        with blaming_damage(folder):
            shape, tensors = read_engine(folder)
            one_stream = self._library.prefers_one_stream(self.instruction_set.encode())
            self._model = LoadedModel(self._library, shape, tensors, max_seq_len, one_stream)
            self.vocab_size = shape.vocab_size
            weights = sum(matrix.inputs * matrix.outputs for matrix in self._model.matrices.values())
            self.draft_context = max(_LEAST_DRAFT_CONTEXT, _DRAFT_PREFILL // max(weights, 1))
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

    @contextmanager
    def observing(self, rows: int) -> Iterator[dict[str, NDArray[np.float32]]]:
        """Give the input of each matrix in a pass of so many rows. A row that a matrix is not given stays 0."""
        matrices = self._model.matrices
        inputs = {name: np.zeros((rows, matrix.inputs), np.float32) for name, matrix in matrices.items()}
        try:
            for name, matrix in matrices.items():
                matrix.observed = buffer_of(inputs[name])
            yield inputs
        finally:
            for matrix in matrices.values():
                matrix.observed = library.Buffer()

    def keep(self, slot: int, pages: Sequence[int], start: int, entries: Sequence[int]) -> None:
        table, path = _integers(pages), _integers(entries)
        self._library.keep(self._model.struct, library.Segment(start=start, pages=buffer_of(table)), buffer_of(path))

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for cache in self._model.kv:
            cache.array[list(destinations)] = cache.array[list(sources)]


def _integers(values: Sequence[int]) -> "Array[c_int32]":
    return (c_int32 * len(values))(*values)
