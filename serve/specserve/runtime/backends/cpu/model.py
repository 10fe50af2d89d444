"""Loads an engine into the structures that the kernels take, and keeps the memory behind them alive."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...api.errors import brief
from ...engine.resources import LazyArray
from .library import PAGE, TYPES, Buffer, Layer, Library, Matrix, Model, Stored, buffer_of
from .stored import LARGEST_ROTATION, MATRICES, Shape, Tensors, matrix_names, rotation_signs

_NORMS = ("attention_norm", "mlp_norm", "query_norm", "key_norm")
_FLOAT_PARTS = (".scales", ".balance", ".bias")
_ALIGNMENT = 64


class Embeddings:
    """The table stays on disk, because it is large and a pass needs only a few of its rows."""

    def __init__(self, table: NDArray[Any], vocab_size: int, hidden_size: int) -> None:
        """Rows are read from the table's file. Through its mapping, each would keep its neighbours in memory too."""
        if not isinstance(table, np.memmap) or table.shape != (vocab_size, hidden_size):
            raise ValueError("the embeddings do not have the model's sizes")
        self._dtype, self._offset, self._row_bytes = table.dtype, table.offset, table.strides[0]
        self._vocab_size = vocab_size
        self._file = open(str(table.filename), "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The rows, end to end."""
        return np.frombuffer(b"".join(map(self._row, tokens)), self._dtype).astype(np.float32)

    def _row(self, token: int) -> bytes:
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"token {token} is outside the vocabulary")
        self._file.seek(self._offset + int(token) * self._row_bytes)
        return self._file.read(self._row_bytes)


class LoadedModel:
    def __init__(self, library: Library, shape: Shape, tensors: Tensors, positions: int, one_stream: int) -> None:
        self._shape, self._tensors = shape, tensors
        self._held: list[NDArray[Any]] = []
        self.embeddings = Embeddings(tensors["embeddings"](), shape.vocab_size, shape.hidden_size)
        prefixes = [f"layers.{index}." for index in range(len(shape.windows))]
        names = matrix_names(shape)
        known = {"embeddings", "norm", *(prefix + name for prefix in prefixes for name in _NORMS)}
        known |= {name + part for name in names for part in ("", ".steps", *_FLOAT_PARTS)}
        if unused := tensors.keys() - known:  # Some tensors are optional, so a damaged name would go unnoticed.
            raise ValueError(f"its {len(prefixes)} layers do not use the tensor {brief(min(unused))}")
        matrices = self._pack(library, names, one_stream)
        self._layers = (Layer * len(prefixes))()
        for index, prefix in enumerate(prefixes):
            self._layers[index] = Layer(
                **{name: matrices[prefix + name] for name in MATRICES},
                **{name: self._hold(self._floats(prefix + name)) for name in _NORMS},
                window=min(shape.windows[index] or 0, positions),
            )
        self.struct = Model(
            *(shape.hidden_size, shape.intermediate_size, shape.heads, shape.kv_heads, shape.head_size),
            *(shape.vocab_size, shape.norm_epsilon, buffer_of(self._layers), matrices["head"]),
            norm=self._hold(self._floats("norm")),
            rope=self._hold(_rotary_table(shape, positions)),
            signs=self._hold(rotation_signs(LARGEST_ROTATION)),
        )
        # The structures hold copies of the matrices' descriptions, and these are views of those copies.
        placed = [*(getattr(layer, name) for layer in self._layers for name in MATRICES), self.struct.head]
        self.matrices: dict[str, Matrix] = dict(zip(names, placed, strict=True))

    def reserve_cache(self, pages: int) -> None:
        """Give each layer its KV cache, which takes only address space until it is written."""
        size = pages, self._shape.kv_heads, 2, PAGE * self._shape.head_size
        self.kv = [LazyArray(size, np.float16) for _ in self._layers]
        for layer, cache in zip(self._layers, self.kv, strict=True):
            layer.kv = buffer_of(cache.array)

    def _pack(self, library: Library, names: list[str], one_stream: int) -> dict[str, Matrix]:
        """Put the matrices in one array, in the order of their use. numpy asks the system for huge pages for it."""
        matrices = {}
        for name in names:
            weights = self._tensors[name]()
            inputs, outputs = weights.shape
            if weights.dtype == np.uint8:  # Its rows are padded and paired.
                (inputs,) = self._tensors[f"{name}.balance"]().shape
            matrix = matrices[name] = Matrix(TYPES.index(weights.dtype.name), inputs, outputs, one_stream)
            matrix.packed.bytes = max(0, library.packed_bytes(matrix))  # `pack` says what is wrong with an invalid one.
        start = self._hold(np.empty(sum(each.packed.bytes for each in matrices.values()) + _ALIGNMENT, np.uint8)).data
        start += -start % _ALIGNMENT
        for name, matrix in matrices.items():
            matrix.packed.data, start = start, start + matrix.packed.bytes
            steps = self._tensors.get(f"{name}.steps", lambda: np.empty(0, np.int8))()
            if steps.dtype != np.int8:
                raise ValueError(f"{name}.steps is not int8")
            parts = self._tensors[name](), steps, *(self._floats(name + part) for part in _FLOAT_PARTS)
            library.pack(matrix, Stored(*map(buffer_of, parts)))
        return matrices

    def _floats(self, name: str) -> NDArray[np.float32]:
        """It is empty if the engine has no such tensor."""
        return np.array(self._tensors[name]() if name in self._tensors else [], np.float32)

    def _hold(self, array: NDArray[Any]) -> Buffer:
        self._held.append(array)
        return buffer_of(array)


def _rotary_table(shape: Shape, positions: int) -> NDArray[np.float32]:
    """The angles are rounded as transformers rounds them. Their sines are taken in float64, so that machines agree."""
    if 2 * len(shape.inv_freq) != shape.head_size:
        raise ValueError("the rotary frequencies do not match the head size")
    with np.errstate(over="ignore", invalid="ignore"):
        frequencies = np.array(shape.inv_freq, np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        table = np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * shape.rope_scale, np.float32)
    if not np.isfinite(table).all():
        raise ValueError("a rotary frequency or their scale is too large, or is not a number")
    return table
