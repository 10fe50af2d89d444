"""The arithmetic of a merge. It is done in float32, a block of rows at a time, and rounded once to the base's type."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..streaming import BLOCK, Floats, TensorFile, write_tensors
from ..tensors import TensorInfo
from .adapter import Adapter
from .changes import Change, Update


class Merger:
    def __init__(self, adapter: Adapter, changes: Mapping[str, Change]) -> None:
        self._adapter, self._changes = adapter, changes
        self._file = TensorFile(adapter.fetch(), adapter.name)
        self._small = lru_cache(maxsize=4)(self._file.floats)  # The parts of all a layer's experts share two pairs.

    def changes(self, base: TensorFile) -> dict[str, Change]:
        """The changes that belong in this file. A new head goes beside the embeddings that it starts from."""
        return {name: change for name, change in self._changes.items() if change.origin in base.tensors}

    def write(self, base: TensorFile, path: Path) -> None:
        tensors = {name: (info, base.raw(name)) for name, info in base.tensors.items()}
        for name, change in self.changes(base).items():
            info = TensorInfo(base.tensors[change.origin].dtype, change.shape)
            tensors[name] = info, self._rounded(name, change, base)
        write_tensors(path, tensors)

    def _rounded(self, name: str, change: Change, base: TensorFile) -> Iterator[bytes]:
        dtype = base.float_type(change.origin)
        for block in self._merged(change, base):
            rounded = block.astype(dtype)
            if not np.isfinite(rounded).all():
                text = f"gives {name} a NaN, or a number too large for {dtype.name}"
                raise self._adapter.fault(text, "Check that its training did not diverge, and that its base is whole.")
            yield rounded.tobytes()

    def _merged(self, change: Change, base: TensorFile) -> Iterator[Floats]:
        """DoRA then scales the weights of each output to a length that it has learned."""
        update = change.update
        if not (update and update.pair.magnitude):
            yield from (block for _, block in self._blocks(change, base))
            return
        lengths = self._file.floats(update.pair.magnitude)
        if update.transposed:  # Each output is a column, so its length takes a pass of its own.
            squares = sum(np.square(block).sum(0, dtype=np.float64) for _, block in self._blocks(change, base))
            factors = (lengths / np.sqrt(squares)).astype(np.float32)
            yield from (block * factors for _, block in self._blocks(change, base))
        else:
            for rows, block in self._blocks(change, base):
                yield block * (lengths[rows] / np.linalg.norm(block, axis=1))[:, None]

    def _blocks(self, change: Change, base: TensorFile) -> Iterator[tuple[slice, Floats]]:
        """Each block, with its rows within its matrix. A vector is one row, and a stack is one matrix after another."""
        file, name = (self._file, change.whole) if change.whole else (base, change.origin)
        *stack, height, width = (1, 1, *change.shape)
        step = max(1, BLOCK // width)
        for matrix in range(math.prod(stack)):
            factors = self._factors(change.update, matrix) if change.update else None
            for first in range(0, height, step):
                rows = slice(first, min(first + step, height))
                block = file.floats(name, (matrix * height + first) * width, (rows.stop - first) * width)
                block = block.reshape(-1, width)
                if factors:
                    block += factors[0][rows] @ factors[1]
                if change.added:
                    block += self._file.floats(change.added[0]) * change.added[1]
                if change.tokens:
                    ids = np.array(change.tokens.ids)
                    here = (first <= ids) & (ids < rows.stop)
                    block[ids[here] - first] = self._small(change.tokens.tensor)[here]
                yield rows, block

    def _factors(self, update: Update, matrix: int) -> tuple[Floats, Floats]:
        """Two matrices whose product is what the stored matrix gains."""
        a, b, expert = self._small(update.pair.a), self._small(update.pair.b), update.expert + matrix
        # A has one expert's rows after another's, whereas the experts' columns alternate in B.
        a, b = a.reshape(update.experts, -1, a.shape[1])[expert], b[:, expert :: update.experts]
        left, right = (a.T, b.T) if update.transposed else (b, a)
        return np.ascontiguousarray(left[update.first_row :]) * np.float32(update.scale), np.ascontiguousarray(right)
