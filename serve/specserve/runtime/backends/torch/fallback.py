"""The kernels are tried on the user's own GPU. If that fails, the server says why and goes on without them."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...engine.runner import Output, Runner, Segment
from .checkpoint import ModelError
from .device import Device
from .toolchain import provide_c_compiler

log = logging.getLogger(__name__)

T = TypeVar("T")
DeviceSampler = Callable[[Sequence[Segment], Any], list[Output]]  # It takes the float32 logits of all the rows.

SAMPLED_ROWS = 64  # at once, on the device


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


def try_sampler(device: Device, runner: Runner, name: str) -> DeviceSampler | None:
    """The device's sampler for a runner that has no graphs of its own, or None if the host must sample."""

    def checked() -> DeviceSampler:
        from .eager_sampler import EagerSampler
        from .sampler import Sampler

        sampler = Sampler(device, runner.vocab_size, runner.slots, SAMPLED_ROWS)
        (eager := EagerSampler(device, sampler, runner.slots, runner.max_seq_len)).check()
        return eager

    if isinstance(made := try_kernels(checked), str):
        log.warning(f"{name} is sampled on the host, which is slower. On the GPU, {made}.")
        return None
    return made


def free_memory() -> None:
    """A runner refers to itself through its steps, so its memory comes back only when cycles are collected."""
    gc.collect()
    torch.cuda.empty_cache()
