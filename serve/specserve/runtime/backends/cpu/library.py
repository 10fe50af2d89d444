"""The compiled kernels, through ctypes. `kernels/api.h` explains each structure and function."""

import ctypes
import logging
import os
import tempfile
import threading
from ctypes import POINTER, Structure, c_char_p, c_double, c_int64, c_void_p
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...api.errors import SpecserveError
from .compiler import stored_library, write_kernels

log = logging.getLogger(__name__)

PAGE, PANEL, GROUP, MAX_NODES, MAX_THREADS = 32, 32, 32, 256, 256
TYPES = ("int8", "float32", "bfloat16", "float16", "uint8")  # The last is int4, with two weights in each byte.


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64))


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_int64, "type inputs outputs one_stream"), *_fields(Buffer, "packed observed"))


class Stored(Structure):
    _fields_ = _fields(Buffer, "weights steps scales balance bias")


# The fields of a layer that an engine's tensors fill.
LAYER_MATRICES = ("qkv", "rates", "output", "gate_up", "down", "side_gate", "side_down")
LAYER_VECTORS = (
    *("attention_norm", "mlp_norm", "attention_post_norm", "mlp_post_norm", "side_post_norm"),
    *("query_norm", "key_norm", "value_norm", "conv", "conv_bias", "decay", "step_bias"),
)


class Layer(Structure):
    _fields_ = (
        *_fields(c_int64, "mixer heads kv_heads head_size value_size window rotated is_gated borrows_kv conv_width"),
        *_fields(c_double, "query_scale residual_scale"),
        *((name, Matrix) for name in LAYER_MATRICES),
        *((name, Buffer) for name in (*LAYER_VECTORS, "rope", "kv", "states", "tap")),
    )


class Model(Structure):
    _fields_ = (
        *_fields(c_int64, "hidden vocab side_size activation positions pages slots is_head"),
        *_fields(c_double, "epsilon logit_cap"),
        *(("layers", Buffer), *_fields(Matrix, "head side")),
        *_fields(Buffer, "norm side_norm signs tap"),
    )


class Segment(Structure):
    _fields_ = (*_fields(c_int64, "start tokens logit_rows slot absorbed settled"), *_fields(Buffer, "parents pages"))


class Batch(Structure):
    _fields_ = _fields(Buffer, "segments embeddings side_embeddings first_inputs logits final_states")


def padded(width: int) -> int:
    """The floats in a row of a product's results."""
    return -(-width // PANEL) * PANEL


def buffer_of(array: "NDArray[Any] | ctypes.Array[Any]") -> Buffer:
    """The caller must keep the array alive for as long as the buffer is in use."""
    if isinstance(array, ctypes.Array):
        return Buffer(ctypes.addressof(array), ctypes.sizeof(array))
    assert array.flags.c_contiguous
    return Buffer(array.ctypes.data, array.nbytes)


class Library:
    """A complaint of the kernels is raised as a ValueError."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path.absolute()))
        except OSError as error:
            raise SpecserveError(
                f"The cpu backend's kernels cannot be loaded ({error}). If their folder is on a file system "
                "that is mounted `noexec`, move the repository, or set TMPDIR to another folder."
            ) from error
        buffer, model = POINTER(Buffer), POINTER(Model)
        self.packed_bytes = self._function("packed_bytes", c_int64, POINTER(Matrix))
        self.pack = self._checked("pack", POINTER(Matrix), POINTER(Stored))
        self.forward = self._checked("forward", model, POINTER(Batch), c_char_p, c_int64)
        self.multiply = self._checked("multiply", model, POINTER(Matrix), buffer, buffer, c_char_p, c_int64)
        self.keep = self._checked("keep", model, POINTER(Segment), buffer)
        self.prefers_one_stream = self._function("prefers_one_stream", c_int64, c_char_p)
        names = map(self._function("instruction_set", c_char_p, c_int64), count())
        self.instruction_sets: list[str] = [name.decode() for name in takewhile(bool, names)]

    def chosen_instruction_set(self) -> str:
        """SPECSERVE_KERNELS, or the fastest that this processor has."""
        name = os.environ.get("SPECSERVE_KERNELS", "").strip() or self.instruction_sets[0]
        if name not in self.instruction_sets:
            raise SpecserveError(
                f"SPECSERVE_KERNELS is {name!r}, but this processor runs {', '.join(self.instruction_sets)}. "
                "Name one of those, or unset it."
            )
        return name

    def _function(self, name: str, result: type, *arguments: type) -> Any:
        function = getattr(self._library, f"ss_{name}")
        function.restype, function.argtypes = result, arguments
        return function

    def _checked(self, name: str, *arguments: type) -> Any:
        def check(complaint: bytes | None, *_: object) -> None:
            if complaint:
                raise ValueError(complaint.decode())

        function = self._function(name, c_char_p, *arguments)
        function.errcheck = check
        return function


_loading = threading.Lock()
_loaded: list[Library] = []


def load_library(folder: Path) -> Library:
    """From the folder if it has the right library, and otherwise freshly compiled.

    A process loads only one, so that all its models share one pool of threads.
    """
    stored = stored_library(folder)
    with _loading:
        if not _loaded:
            _loaded.append(Library(stored) if stored else _compiled())
        return _loaded[0]


def _compiled() -> Library:
    log.warning("Compiling the cpu kernels, since the engine has none for this machine and release.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a library that is loaded.
        return Library(write_kernels(Path(folder)))
