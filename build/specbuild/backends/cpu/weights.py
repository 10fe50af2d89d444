"""Reads a checkpoint's tensors one at a time, and notices any weights that were never asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy, and so safetensors, the bfloat16 type.
import numpy as np
from numpy.typing import NDArray

from ...errors import RecipeError
from ...models.checkpoint.tensors import FLOATS, is_weight, open_safetensors


class Weights:
    def __init__(self, files: Sequence[Path], name: str) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        for path in files:
            with open_safetensors(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))
        self._unread = set(filter(is_weight, self._files))

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def stored(self, key: str, *shape: int) -> NDArray[Any]:
        """The tensor in the checkpoint's own type."""
        if key not in self._files:
            raise RecipeError(f"{self._name} has no tensor {key}. Check that its config.json is its own.")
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
        tensor = self.stored(key, *shape).astype(np.float32)
        if not np.isfinite(tensor).all():
            raise RecipeError(f"{key} of {self._name} holds NaN or infinity. Download or save it again.")
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            raise RecipeError(
                f"{self._name} has {len(self._unread)} tensors that its architecture does not use, such as "
                f"{min(self._unread)}. Leaving them out would change its answers; check its config.json."
            )
