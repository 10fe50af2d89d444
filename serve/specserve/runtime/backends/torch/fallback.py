"""The kernels are tried on the user's own GPU. If that fails, the server says why and goes on without them."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from .checkpoint import ModelError
from .toolchain import provide_c_compiler

T = TypeVar("T")


class FailedCheck(Exception):
    """Its message is a clause, such as "its logits differ"."""


def try_kernels(make: Callable[[], T]) -> T | str:
    """Return what `make` returns, or a clause that says why it failed."""
    try:
        provide_c_compiler()
        return make()
    except FailedCheck as error:
        reason = str(error)
    except Exception as error:  # A compiler's message quotes the source first, so it is the end that is kept.
        reason = f"it failed with {type(error).__name__}: {' '.join(str(error).split())[-600:].rstrip('.')}"
    try:
        free_memory()
    except RuntimeError as error:  # After an illegal memory access, every call to CUDA fails.
        raise ModelError(
            f"A GPU kernel has left CUDA unusable: {reason}. If it is the fast runner's, set `runner: transformers`."
        ) from error
    return reason


def free_memory() -> None:
    """A runner refers to itself through its steps, so its memory comes back only when cycles are collected."""
    gc.collect()
    torch.cuda.empty_cache()
