"""Each faster way to run a model is tried on the user's own machine. If it fails, the server goes on without it."""

import atexit
import gc
import logging
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ...engine.runner import Output, Runner, Segment
from .checkpoint import ModelError
from .device import Device

_TOKENS = 12  # which fit in one page
_TOLERANCE = 0.15  # as a share of the logits' spread; 16-bit rounding gives far less, and a lost context far more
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


class RollbackTrial:
    """The transformers runner tries each way of running a model on a few tokens before it trusts that way."""

    def __init__(self, model: Any, vocab_size: int, max_seq_len: int, slots: int) -> None:
        """The model, as it is now, gives the logits that are expected from then on."""
        self._vocab_size, count = vocab_size, min(_TOKENS, max_seq_len)
        self._tokens = np.random.default_rng(0).integers(0, vocab_size, count).tolist()
        # The slots are out of order and have one between them, so that a row is not taken for a slot.
        self._cuts = {min(2, slots - 1): count * 2 // 3, 0: count // 3}
        with torch.no_grad():
            output = model(input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False)
        self._expected = self._on_host(output.logits[0])

    def __call__(self, forward: Callable[[Sequence[Segment]], Any]) -> bool:
        """Whether passes that overwrite a wrong draft give the logits of one pass with no cache."""
        tokens, cuts, expected = self._tokens, self._cuts.items(), self._expected
        with torch.no_grad():
            with_prompt = forward([Segment(0, 0, tokens, 2)])
            drafted = {slot: tokens[:cut] + tokens[cut:][::-1] for slot, cut in cuts}
            # A recurrent state absorbs only some of the right tokens, so that it must also catch up with the others.
            forward([Segment(slot, 0, drafted[slot], 1, pages=[slot], settled=cut // 2) for slot, cut in cuts])
            rolled_back = forward(
                [Segment(slot, cut, tokens[cut:], len(tokens) - cut, pages=[slot]) for slot, cut in cuts]
            )
        pairs = (with_prompt, expected[-2:]), (rolled_back, torch.cat([expected[cut:] for _, cut in cuts]))
        limit = _TOLERANCE * expected.std(dim=1).mean()
        return all((self._on_host(found) - wanted).std(dim=1).mean() <= limit for found, wanted in pairs)

    def _on_host(self, logits: Any) -> Any:
        return logits[:, : self._vocab_size].float().cpu()


def provide_c_compiler() -> None:
    """Set CC, unless OpenAI's Triton will find a compiler by itself. It builds a small launcher as it first runs.

    PyTorch's older `runtime` images have no C compiler, so the [torch] extra brings Zig's.
    """
    if os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return
    if (ziglang := find_spec("ziglang")) and ziglang.origin:
        folder = tempfile.mkdtemp(prefix="specserve-cc-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        zig = str(Path(ziglang.origin).with_name("zig"))
        # With a target, Zig uses its own C headers. Its runtime library is not needed, and is slow to build.
        command = [zig, "cc", "-target", f"{platform.machine()}-linux-gnu", "-rtlib=none", "-idirafter", "/usr/include"]
        script = Path(folder, "cc")  # Triton takes CC as one word, so this needs a script.
        script.write_text(f'#!/bin/sh\nZIG_GLOBAL_CACHE_DIR={shlex.quote(folder)} exec {shlex.join(command)} -w "$@"\n')
        script.chmod(0o700)
        os.environ["CC"] = str(script)
