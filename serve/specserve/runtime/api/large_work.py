"""Runs the work on large requests off the event loop, one job at a time.

Every busy thread competes with the loop for the GIL, so several at once would starve it.
"""

import asyncio
import functools
import itertools
import os
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

SMALL_BYTES = 2**16
_BYTES_PER_ITEM = 32
_MOST_ITEMS = 2 * SMALL_BYTES // _BYTES_PER_ITEM  # Data with this many is far from small.
_LONGEST_REST_SECONDS = 0.1

Result = TypeVar("Result")
_Jobs = queue.PriorityQueue[tuple[int, int, Callable[[], Any], Future[Any]]]

_arrivals = itertools.count()


@functools.cache
def _worker(process: int) -> tuple[ThreadPoolExecutor, _Jobs]:
    """It is kept by process id, because a forked child does not inherit the thread."""
    return ThreadPoolExecutor(1, thread_name_prefix="large-work"), queue.PriorityQueue()


async def by_size(size: int, work: Callable[[], Result]) -> Result:
    """`size` is about how many bytes the work covers. Small work is done at once, and the rest smallest first."""
    if size <= SMALL_BYTES:
        return work()
    result: Future[Result] = Future()
    thread, waiting = _worker(os.getpid())
    waiting.put((size, next(_arrivals), work, result))
    thread.submit(_run_smallest, waiting)
    return await asyncio.wrap_future(result)


async def off_loop(size: int, work: Callable[[], Result]) -> Result:
    """The same for work that would hold up the loop even when it is small, such as tokenizing."""
    return await (asyncio.to_thread(work) if size <= SMALL_BYTES else by_size(size, work))


def rough_size(*data: object) -> int:
    """About how long plain data is as JSON. It counts only a part of a large one, and so is quick."""
    size, items = 0, list(data)
    for item in items:  # The list grows meanwhile.
        if isinstance(item, (dict, list, tuple)):
            size += _BYTES_PER_ITEM * len(item)
            items += itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS - len(items))
        elif isinstance(item, str):
            size += len(item)
    return size


def _run_smallest(waiting: _Jobs) -> None:
    """The loop gives up the GIL at every system call, so with a backlog it needs this thread to rest between jobs."""
    started = time.thread_time()
    _run(*waiting.get_nowait()[2:])
    if not waiting.empty():
        time.sleep(min(time.thread_time() - started, _LONGEST_REST_SECONDS))


def _run(work: Callable[[], Result], result: Future[Result]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
            del result  # Otherwise the error's traceback would hold its own future, in a cycle.
