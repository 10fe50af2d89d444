"""From a checkpoint's tensors to those of an unquantized engine, whose files the runtime's `stored.py` describes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy, and so safetensors, the bfloat16 type.
import numpy as np
from numpy.typing import NDArray

from specserve.cli.progress import track
from specserve.runtime.backends.cpu.stored import narrowest, write_engine_files

from ...errors import RecipeError
from ...models.checkpoint.tensors import FLOATS, is_weight, open_safetensors, shapes_in
from ...models.stored_tensors import ITS_OWN_CONFIG, by_usual_name
from ...models.tensor_shapes import EMBEDDINGS, LM_HEAD
from .families import Llama
from .layout import Layout
from .support import expected_tensors

Named = Iterator[tuple[str, NDArray[Any]]]


class Weights:
    """Reads a checkpoint's tensors one at a time, and notices any weights that were never asked for."""

    def __init__(
        self,
        files: Sequence[Path],
        name: str,
        stored_names: Callable[[Collection[str]], dict[str, str]] = by_usual_name,
    ) -> None:
        """`stored_names` gives the checkpoint's name for each of those by which tensors are asked for."""
        self._name = name
        tensors = {path: shapes_in([path]) for path in files}
        self._files = {key: path for path, own in tensors.items() for key in own}
        self._keys = stored_names(self._files)
        self.shapes = {key: tensors[self._files[stored]][stored] for key, stored in self._keys.items()}
        self._unread = set(filter(is_weight, self._files))

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def integers(self, key: str) -> NDArray[np.int64]:
        with open_safetensors(self._files[self._keys[key]]) as file:
            return np.asarray(file.get_tensor(self._keys[key]), np.int64)

    def stored(self, key: str, *shape: int) -> NDArray[Any]:
        """The tensor in the checkpoint's own type."""
        if key not in self._keys:
            raise RecipeError(f"{self._name} has no tensor {key}. {ITS_OWN_CONFIG}")
        key = self._keys[key]
        # Opened afresh each time, so that the pages already read do not stay mapped.
        with open_safetensors(self._files[key]) as file:
            part = file.get_slice(key)
            if part.get_dtype() not in FLOATS or tuple(part.get_shape()) != shape:
                raise RecipeError(
                    f"{key} of {self._name} is {part.get_dtype()} {part.get_shape()}, but its config.json "
                    f"implies floats of shape {list(shape)}. Use the original, unquantized checkpoint."
                )
            self._unread.discard(key)
            tensor: NDArray[Any] = file.get_tensor(key)
        return tensor

    def floats(self, key: str, *shape: int) -> NDArray[np.float32]:
        return self.finite(key, *shape).astype(np.float32)

    def finite(self, key: str, *shape: int) -> NDArray[Any]:
        """The tensor in 16 bits if the checkpoint has it so, and otherwise in float32."""
        tensor = self.stored(key, *shape)
        tensor = tensor if tensor.itemsize <= 4 else tensor.astype(np.float32)
        if not np.isfinite(tensor).all():
            raise RecipeError(f"{key} of {self._name} holds NaN or infinity. Download or save it again.")
        return tensor

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        if unread := [name for name in self._unread if not is_spare(name)]:
            raise RecipeError(
                f"{self._name} has {len(unread)} tensors that its architecture does not use, such as "
                f"{min(unread)}. Leaving them out would change its answers; check its config.json."
            )


def write_engine(family: Llama, weights: Weights, folder: Path, description: str) -> None:
    layout = family.layout
    write_engine_files(folder, layout.shape.spec("none"), converted(layout, weights, description))
    weights.check_all_read(expected_tensors(family).is_spare)


def converted(layout: Layout, weights: Weights, description: str) -> Named:
    # Tied tables may be stored under either name. If both are stored, each is used, as in transformers.
    twins = {EMBEDDINGS: LM_HEAD, LM_HEAD: EMBEDDINGS} if layout.tied_embeddings else {}
    for tensor in track(layout.tensors, description):
        read, parts = {"table": weights.stored, "vector": weights.floats, "matrix": weights.finite}[tensor.kind], []
        for piece in tensor.pieces:
            name = piece.name if piece.name in weights else twins.get(piece.name, piece.name)
            parts.append(piece.taken(read(name, *piece.shape)))
        if tensor.kind != "matrix":
            yield tensor.name, parts[0] if tensor.kind == "table" else np.concatenate(parts).astype(np.float32)
        elif parts[0].itemsize > 2 or len({part.dtype for part in parts}) > 1:
            yield tensor.name, narrowest(np.concatenate([part.astype(np.float32, copy=False) for part in parts])).T
        else:
            yield tensor.name, np.concatenate(parts).T
