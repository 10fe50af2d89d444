"""What safetensors files hold, read from their headers alone."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...errors import RecipeError

FLOATS = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.elements * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class StoredSize:
    """A field is None if it cannot be learned without downloading the weights."""

    elements: int | None = None  # the number of parameters, unless several are packed into one element
    bytes: int | None = None


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise RecipeError(
            f"{path} is not a whole safetensors file ({error}). Download it again; in a git clone, run `git lfs pull`."
        ) from error


def read_tensors(paths: Iterable[Path]) -> dict[str, TensorInfo]:
    tensors = {}
    for path in paths:
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118  The file is not a dict.
                part = file.get_slice(name)
                tensors[name] = TensorInfo(part.get_dtype(), tuple(part.get_shape()))
    return tensors


def shapes_in(paths: Iterable[Path]) -> dict[str, tuple[int, ...]]:
    return {name: info.shape for name, info in read_tensors(paths).items()}


def is_weight(name: str) -> bool:
    """Older checkpoints also hold buffers, such as rope tables and the causal mask, which loaders make afresh."""
    return name.endswith((".weight", ".bias")) and not name.endswith(("attn.bias", "attention.bias"))


def size_of_files(paths: Iterable[Path]) -> StoredSize:
    try:
        tensors = read_tensors(paths)
    except RecipeError:  # A check needs no weights, and a build reports damaged ones as it reads them.
        return StoredSize()
    return StoredSize(sum(info.elements for info in tensors.values()), sum(info.bytes for info in tensors.values()))
