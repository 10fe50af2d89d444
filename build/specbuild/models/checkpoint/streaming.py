"""Reads and writes safetensors files in blocks. The library holds all of a file's tensors in memory to write it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import RecipeError
from .tensors import TensorInfo, read_tensors

Floats = NDArray[np.float32]

BLOCK = 2**22  # elements, or bytes of a tensor that is only copied
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class TensorFile:
    """It maps nothing, so what has been read does not stay in the process's memory."""

    def __init__(self, path: Path, owner: str) -> None:
        self.path, self._owner = path, owner
        self.tensors = read_tensors([path])  # This has the library check the header.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        self._starts = {name: 8 + length + header[name]["data_offsets"][0] for name in self.tensors}

    def float_type(self, name: str) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401  Teaches numpy the bfloat16 type.

        if (dtype := self.tensors[name].dtype) not in _TYPES:
            raise RecipeError(
                f"{name} of {self._owner} is {dtype}, and only 16-bit and 32-bit floats can be merged. "
                "Name the original, unquantized checkpoint."
            )
        return np.dtype(_TYPES[dtype])

    def floats(self, name: str, start: int = 0, count: int | None = None) -> Floats:
        """A run of the flattened tensor, or else all of it in its own shape."""
        info, dtype = self.tensors[name], self.float_type(name)
        offset = self._starts[name] + start * dtype.itemsize
        values = np.fromfile(self.path, dtype, info.elements if count is None else count, offset=offset)
        return values.astype(np.float32, copy=False).reshape(info.shape if count is None else -1)

    def raw(self, name: str) -> Iterator[bytes]:
        size = self.tensors[name].bytes
        with self.path.open("rb") as file:
            file.seek(self._starts[name])
            for start in range(0, size, BLOCK):
                yield file.read(min(BLOCK, size - start))


def write_tensors(path: Path, tensors: Mapping[str, tuple[TensorInfo, Iterable[bytes]]]) -> None:
    """The widest types come first, so that every tensor is aligned."""
    names = sorted(tensors, key=lambda name: (-TensorInfo(tensors[name][0].dtype, (8,)).bytes, name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        info = tensors[name][0]
        header[name] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": [end, end := end + info.bytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(tensors[name][1])
