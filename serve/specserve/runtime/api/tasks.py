"""Helpers for the event loop: one worker thread for large requests, and tasks that end together."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

LARGE_BYTES = 2**16  # A message with more bytes than this is too large to be read on the event loop.

Result = TypeVar("Result")


async def offload(work: Callable[[], Result], is_large: bool) -> Result:
    """Do small work at once, and large work on the worker thread.

    There is only one such thread, because every busy thread competes with the event loop for the GIL.
    """
    if not is_large:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_worker(os.getpid()), work)


async def in_thread(work: Callable[[], Result], is_large: bool) -> Result:
    """Like `offload`, for work such as tokenizing, which would hold up the event loop even when it is small."""
    return await (offload(work, is_large) if is_large else asyncio.to_thread(work))


@functools.cache
def _worker(process: int) -> ThreadPoolExecutor:
    """The executor is cached by process id, because a forked child does not inherit its thread."""
    return ThreadPoolExecutor(1, thread_name_prefix="large-work")


async def run_together(*jobs: Awaitable[None], until: str = asyncio.FIRST_EXCEPTION) -> None:
    """Cancel the jobs that are left once `until` holds, and raise the error of one that failed."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
