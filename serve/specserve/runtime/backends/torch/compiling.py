"""Runs a step of the transformers runner through torch.compile, with CUDA graphs on a GPU."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_SHORTEST_SPAN = 256
# Older releases of torch record and replay CUDA graphs only on the first thread that uses them.
_GRAPH_THREAD = ThreadPoolExecutor(1, thread_name_prefix="graphs")


def compiled(step: Callable[..., Any], cache: Iterable[Any], on_gpu: bool) -> Callable[..., Any]:
    """`step` takes tensors, and writes to the buffers of `cache`."""
    for buffer in cache:
        torch._dynamo.mark_static_address(buffer)  # A CUDA graph may write only to a static address.
    torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, 64)  # all models share it
    if not hasattr(torch.compiler, "is_exporting"):
        # torch 2.6 lacks this, and cannot trace transformers' fallback for it.
        torch.compiler.is_exporting = _never_exporting
    options = {"triton.cudagraphs": on_gpu}  # This is all that mode="reduce-overhead" would set.
    if torch.__version__ < "2.13" and not on_gpu:  # 2.6 writes invalid C++ for the mask's bounds check
        options["assert_indirect_indexing"] = False
    return functools.partial(_run_compiled, _GRAPH_THREAD.submit(torch.compile, step, options=options).result())


def _run_compiled(step: Any, *tensors: Any) -> Any:
    def run() -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape) if size > 1])
        with torch.no_grad():
            return step(*tensors).clone()  # the next replay of any graph may overwrite the original

    return _GRAPH_THREAD.submit(run).result()


def _never_exporting() -> bool:
    return False


def bucketed(rows: int, past: int, width: int) -> tuple[int, int, int]:
    """A CUDA graph is recorded for each shape, so keep them few."""
    return _power_of_two(rows), _power_of_two(max(past, _SHORTEST_SPAN)), _power_of_two(width)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
