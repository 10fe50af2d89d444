"""Loads an engine into the structures that the kernels take, and keeps the memory behind them alive."""

import weakref
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ...api.errors import brief
from .library import LAYER_VECTORS, TYPES, Buffer, Layer, Library, Matrix, Model, Stored, buffer_of
from .shape import Activation, LayerShape, Mixer, Rope, Shape
from .stored import LARGEST_ROTATION, Tensors, rotation_signs

_FLOAT_PARTS = (".scales", ".balance", ".bias")
_ALIGNMENT = 64


class Embeddings:
    """The table stays on disk, because it is large and a pass needs only a few of its rows."""

    def __init__(self, table: NDArray[Any], vocab_size: int, width: int, scale: float) -> None:
        """Rows are read from the table's file. Through its mapping, each would keep its neighbours in memory too."""
        if not isinstance(table, np.memmap) or table.shape != (vocab_size, width):
            raise ValueError("the embeddings do not have the model's sizes")
        self._dtype, self._offset, self._row_bytes = table.dtype, table.offset, table.strides[0]
        self._vocab_size, self._scale = vocab_size, np.float32(scale)
        self._file = open(str(table.filename), "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        rows = np.frombuffer(b"".join(map(self._row, tokens)), self._dtype).astype(np.float32).reshape(len(tokens), -1)
        return rows if self._scale == 1 else rows * self._scale

    def _row(self, token: int) -> bytes:
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"token {token} is outside the vocabulary")
        self._file.seek(self._offset + int(token) * self._row_bytes)
        return self._file.read(self._row_bytes)


class LoadedModel:
    def __init__(self, library: Library, shape: Shape, tensors: Tensors, positions: int, one_stream: int) -> None:
        """A draft head may lack the embeddings and the LM head, which its runner then takes from the target."""
        self.shape, self._tensors, self._unread = shape, tensors, set(tensors)
        self._held: list[NDArray[Any]] = []
        side_size, names = shape.side_size or 0, shape.matrix_names
        if not shape.is_head or "embeddings" in tensors:
            self.embeddings = self._table("embeddings", shape.hidden_size, shape.embedding_scale)
        self.side_embeddings = (
            self._table("side_embeddings", len(shape.layers) * side_size, side_size**0.5) if side_size else None
        )
        matrices = self._pack(library, names if not shape.is_head or "head" in tensors else names[:-1], one_stream)
        ropes = [self._hold(_rotary_table(rope, positions)) for rope in shape.ropes]
        self.layers = (Layer * len(shape.layers))()
        for index, layer in enumerate(shape.layers):
            self.layers[index] = self._layer(f"layers.{index}.", layer, ropes, positions)
        self.struct = Model(
            *(shape.hidden_size, shape.vocab_size, side_size, get_args(Activation).index(shape.activation), positions),
            is_head=shape.is_head,
            epsilon=shape.norm_epsilon,
            logit_cap=shape.logit_cap or 0,
            layers=buffer_of(self.layers),
            **{name: self._hold(self.floats(name)) for name in ("norm", "side_norm")},
            signs=self._hold(rotation_signs(LARGEST_ROTATION)),
        )
        # The structures hold copies of the matrices' descriptions, and these are views of those copies.
        self.matrices: dict[str, Matrix] = {}
        for name, matrix in matrices.items():
            if name == "fc":  # No pass uses it, so it has no field.
                self.matrices[name] = matrix
                continue
            *place, field = name.split(".")
            setattr(owner := self.layers[int(place[1])] if place else self.struct, field, matrix)
            self.matrices[name] = getattr(owner, field)
        if [layer.down.inputs for layer in self.layers] != [layer.intermediate_size for layer in shape.layers]:
            raise ValueError("a matrix does not have the model's sizes")

    def check_all_read(self) -> None:
        """Some tensors are optional, so a damaged name would otherwise go unnoticed."""
        if self._unread:
            raise ValueError(f"its {len(self.layers)} layers do not use the tensor {brief(min(self._unread))}")

    def floats(self, name: str) -> NDArray[np.float32]:
        """It is empty if the engine has no such tensor."""
        return np.array(self._read(name) if name in self._tensors else [], np.float32)

    def _layer(self, prefix: str, shape: LayerShape, ropes: Sequence[Buffer], positions: int) -> Layer:
        layer = Layer(
            *(get_args(Mixer).index(shape.mixer), shape.heads, shape.kv_heads, shape.head_size),
            value_size=shape.value_size or shape.head_size,
            window=min(shape.window or 0, positions),
            is_gated=shape.is_gated,
            borrows_kv=shape.kv_from is not None,
            conv_width=shape.conv_width,
            query_scale=shape.query_scale or np.float32(1) / np.sqrt(np.float32(shape.head_size)),
            residual_scale=self.floats(f"{prefix}residual_scale").prod(),
            **{name: self._hold(self.floats(prefix + name)) for name in LAYER_VECTORS},
        )
        if shape.rope is not None:
            layer.rope, layer.rotated = ropes[shape.rope], 2 * len(self.shape.ropes[shape.rope].inv_freq)
        return layer

    def _table(self, name: str, width: int, scale: float) -> Embeddings:
        table = self._read(name)
        return Embeddings(table, len(table) if self.shape.is_head else self.shape.vocab_size, width, scale)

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
            steps = self._read(f"{name}.steps") if f"{name}.steps" in self._tensors else np.empty(0, np.int8)
            if steps.dtype != np.int8:
                raise ValueError(f"{name}.steps is not int8")
            parts = self._read(name), steps, *(self.floats(name + part) for part in _FLOAT_PARTS)
            library.pack(matrix, Stored(*map(buffer_of, parts)))
        return matrices

    def _read(self, name: str) -> NDArray[Any]:
        self._unread.discard(name)
        return self._tensors[name]()

    def _hold(self, array: NDArray[Any]) -> Buffer:
        self._held.append(array)
        return buffer_of(array)


def _rotary_table(rope: Rope, positions: int) -> NDArray[np.float32]:
    """The angles are rounded as transformers rounds them. Their sines are taken in float64, so that machines agree."""
    with np.errstate(over="ignore", invalid="ignore"):
        frequencies = np.array(rope.inv_freq, np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        table = np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * rope.scale, np.float32)
    if not np.isfinite(table).all():
        raise ValueError("a rotary frequency or their scale is too large, or is not a number")
    return table
