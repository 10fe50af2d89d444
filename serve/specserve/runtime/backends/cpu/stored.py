"""An engine's files: its shape and the places of its tensors in `engine.json`, and the tensors in `weights.bin`.

A matrix is stored as [inputs, outputs]. Any may have `NAME.bias`. One of integers has `NAME.scales`, and its input
is multiplied by `NAME.balance` and then rotated. Engines of format 2 have no balance.

An int4 weight is a level from -8 to 7 times a step from -15 to 15. `NAME.steps` has one for each output and each group
of 32 inputs, the last of which is padded. A group takes 16 rows of uint8, which hold its levels plus 8: those of its
first 16 inputs in the low four bits, and the others in the high four.

A layer's tensors are named `layers.N.NAME`, after the fields of a `Layer` in `kernels/api.h`.

Nothing here depends on the processor, because the kernels lay the matrices out as they load them.
"""

import errno
import hashlib
import json
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # noqa: F401  Teaches numpy the bfloat16 type.
import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from ...api.manifest import RepositoryError
from . import CALIBRATED_FORMAT, ENGINE_FORMAT
from .shape import Shape, Size

SPEC_FILE, WEIGHTS_FILE = "engine.json", "weights.bin"
LARGEST_ROTATION = 128
_ALIGNMENT, _STRIP = 64, 32

# A tensor is mapped when it is asked for, so that its pages can leave memory as soon as it has been packed.
Tensors = Mapping[str, Callable[[], NDArray[Any]]]


@dataclass(frozen=True)
class Place:
    dtype: Literal["int8", "uint8", "float32", "bfloat16", "float16", "float64"]
    shape: tuple[Size, ...]
    offset: NonNegativeInt

    def read(self, folder: Path) -> NDArray[Any]:
        path, end = folder / WEIGHTS_FILE, self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if end > (size := path.stat().st_size):
            raise ValueError(f"{WEIGHTS_FILE} has {size:,} bytes, but a tensor ends at byte {end:,}")
        return np.memmap(path, self.dtype, "r", self.offset, self.shape)


PLACES = TypeAdapter(dict[str, Place])


def rotation_signs(size: int) -> NDArray[np.float32]:
    """The signs before the Hadamard rotation. They are from a hash, since numpy's generators may change."""
    return np.frombuffer(hashlib.shake_128(b"specserve").digest(size), np.uint8) % 2 * np.float32(2) - np.float32(1)


def narrowest(weight: NDArray[np.float32]) -> NDArray[Any]:
    """In 16 bits if that loses nothing, which halves the memory and the bytes that each pass reads."""
    with np.errstate(over="ignore"):
        narrow = (weight.astype(dtype) for dtype in ("bfloat16", "float16"))
        return next((each for each in narrow if np.array_equal(each.astype(np.float32), weight)), weight)


@contextmanager
def blaming_damage(folder: Path) -> Iterator[None]:
    """Whatever a damaged engine makes the block raise becomes one short error."""
    try:
        yield
    except (OSError, MemoryError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise RepositoryError(
                f"The engine in {folder} cannot be loaded: it needs more memory than this process may use. "
                "Raise its `ulimit -v`, lower limits.max_seq_len, or choose a smaller model."
            ) from error
        raise RepositoryError(
            f"The engine in {folder} cannot be loaded: {_reason(error)}. "
            "If it is damaged, copy it again, or build it with --force."
        ) from error


def _reason(error: Exception) -> str:
    """In one short line, since an error may quote a whole file, or list a fault for each of its tensors."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"
    else:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return textwrap.shorten(reason, 400)


def read_engine(folder: Path) -> tuple[Shape, Tensors]:
    spec = json.loads((folder / SPEC_FILE).read_bytes())
    if spec["version"] > ENGINE_FORMAT:
        raise RepositoryError(
            f"{folder} has engine format {spec['version']}, and this release reads up to {ENGINE_FORMAT}. "
            "Upgrade specserve."
        )
    places = PLACES.validate_python(spec["tensors"])
    for name in places if spec["version"] >= CALIBRATED_FORMAT else ():
        if name.endswith(".scales") and (balance := name.replace(".scales", ".balance")) not in places:
            raise KeyError(balance)
    return Shape.read(spec), {name: partial(place.read, folder) for name, place in places.items()}


def write_engine_files(folder: Path, spec: Mapping[str, Any], tensors: Iterable[tuple[str, NDArray[Any]]]) -> None:
    places = {}
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for name, tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places[name] = {"dtype": tensor.dtype.name, "shape": tensor.shape, "offset": file.tell()}
            file.write(_in_order(tensor).view(np.uint8).data)
    (folder / SPEC_FILE).write_text(json.dumps({**spec, "tensors": places}), encoding="utf-8")


def _in_order(tensor: NDArray[Any]) -> NDArray[Any]:
    """numpy copies a transposed matrix several times faster in strips, which stay in the processor's cache."""
    if tensor.flags.c_contiguous:
        return tensor.reshape(-1)
    copy = np.empty(tensor.shape, tensor.dtype)
    for start in range(0, tensor.shape[-1], _STRIP):
        copy[..., start : start + _STRIP] = tensor[..., start : start + _STRIP]
    return copy
