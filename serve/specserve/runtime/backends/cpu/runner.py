"""The `cpu` backend's runner: one call into the kernels for each pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Array, c_int32
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...engine.resources import thread_count
from ...engine.runner import Segment
from ...engine.sampling import HostRunner, Logits
from . import compiler, library
from .cache import Cache
from .library import MAX_NODES, MAX_THREADS, PAGE, Batch, buffer_of, padded
from .model import LoadedModel
from .stored import blaming_damage, read_engine

# A draft would take longer to read all of a long prompt than it saves, and prompt lookup covers what it leaves out. It
# reads as many tokens as it can with so many multiplications, which take a few hundredths of a second.
_DRAFT_PREFILL, _LEAST_DRAFT_CONTEXT = 16 * 10**9, 128


class CpuRunner(HostRunner):
    max_branches = MAX_NODES
    needs_a_row = False
    page_size = PAGE

    def __init__(
        self, folder: Path, max_seq_len: int, slots: int, kernels: Path | None = None, taps: Sequence[int] = ()
    ) -> None:
        """In a repository, the `kernels` are beside the engine."""
        self.max_seq_len, self.slots, self.taps = max_seq_len, slots, taps
        self.kernels = kernels or folder.parent / compiler.FOLDER
        self._library = library.load_library(self.kernels)
        self.instruction_set = self._library.chosen_instruction_set()
        self.threads = min(thread_count(), MAX_THREADS)
        self._absorbed = [0] * slots  # how many entries each slot's recurrent state holds
        with blaming_damage(folder):
            shape, tensors = read_engine(folder)
            one_stream = self._library.prefers_one_stream(self.instruction_set.encode())
            self.model = LoadedModel(self._library, shape, tensors, max_seq_len, one_stream)
            self.cache = cache = Cache(self.model, slots, max_seq_len, taps)
            self.vocab_size, self.pages = shape.vocab_size, cache.pages
            self.kv_bytes_per_token, self.state_bytes = cache.bytes_per_token, cache.state_bytes
            self._finish_loading()
            self.model.check_all_read()

    def _finish_loading(self) -> None:
        weights = sum(matrix.inputs * matrix.outputs for matrix in self.model.matrices.values())
        self.draft_context = max(_LEAST_DRAFT_CONTEXT, _DRAFT_PREFILL // max(weights, 1))
        self.forward([Segment(0, 0, [0], 0)])  # The kernels check every size in each pass.

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        tokens, side = [token for segment in segments for token in segment.tokens], self.model.side_embeddings
        more = {"side_embeddings": side.rows(tokens)} if side else {}
        return self._pass(segments, embeddings=self.model.embeddings.rows(tokens), **more)

    def _pass(self, segments: Sequence[Segment], **arrays: NDArray[np.float32]) -> list[Logits]:
        """`arrays` are named as in a `Batch`."""
        edges, width = list(accumulate((each.logit_rows for each in segments), initial=0)), self.model.struct.vocab
        logits = np.empty((edges[-1], padded(width)), np.float32)
        parents = [_integers(segment.parents) for segment in segments]
        pages = [_integers(each.table(PAGE)) for each in segments]
        described = (library.Segment * len(segments))()
        for i, each in enumerate(segments):
            absorbed = self._absorbed[each.slot] if self.state_bytes and each.start else 0
            sizes = each.start, len(each.tokens), each.logit_rows, each.slot, absorbed, each.absorbed_after(absorbed)
            described[i] = library.Segment(*sizes, buffer_of(parents[i]), buffer_of(pages[i]))
        buffers = {name: buffer_of(array) for name, array in arrays.items()}
        batch = Batch(buffer_of(described), logits=buffer_of(logits), **buffers)
        self._library.forward(self.model.struct, batch, self.instruction_set.encode(), self.threads)
        for done in described if self.state_bytes else ():
            self._absorbed[done.slot] = done.settled
        return [logits[first:last, :width] for first, last in pairwise(edges)]

    @contextmanager
    def observing(self, rows: int) -> Iterator[dict[str, NDArray[np.float32]]]:
        """Give the input of each matrix in a pass of so many rows. A row that a matrix is not given stays 0."""
        matrices = self.model.matrices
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
        segment = library.Segment(start=start, slot=slot, absorbed=self._absorbed[slot], pages=buffer_of(table))
        self._library.keep(self.model.struct, segment, buffer_of(path))

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self.cache.copy_pages(sources, destinations)

    def save_state(self, slot: int, place: int) -> None:
        self.cache.save_state(slot, place)

    def load_state(self, slot: int, place: int, length: int) -> None:
        self.cache.load_state(slot, place)
        self._absorbed[slot] = length


def _integers(values: Sequence[int]) -> "Array[c_int32]":
    return (c_int32 * len(values))(*values)
