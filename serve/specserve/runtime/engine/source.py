"""Connects the scheduler to an event loop. Passes run on a thread, so that the loop stays free for requests."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from ..api.tokens import TokenChunk, TokenRequest
from ..speculation.loop import SpeculativeLoop
from .scheduler import Batch, Scheduler


class LocalSource:
    def __init__(self, loop: SpeculativeLoop, scheduler: Scheduler) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._thread = _pass_thread()
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """The engine does not wait for the caller, so one more pass may run for a request that has left."""
        rounds, chunks = self._loop.generate(request), asyncio.Queue[TokenChunk | None]()

        async def speculate() -> None:
            async with aclosing(rounds):
                async for chunk in rounds:
                    chunks.put_nowait(chunk)

        result = self._scheduler.add(speculate())
        result.add_done_callback(lambda _: chunks.put_nowait(None))
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        try:
            while chunk := await chunks.get():
                yield chunk
            result.result()
        finally:
            result.cancel()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _step_while_busy(self) -> None:
        try:
            while batch := self._scheduler.schedule():
                await self._run(batch)
        finally:  # If this task is cancelled or fails, no request is left waiting for it.
            self._scheduler.cancel_all()

    async def _run(self, batch: Batch) -> None:
        queue, work = batch.queue, self._thread.submit(batch.run)
        outputs = asyncio.wrap_future(work)
        try:
            finished, _ = await asyncio.wait([outputs], timeout=queue.timeout)
        finally:
            outputs.cancel()
        if not finished:  # The stuck thread cannot be stopped, so later passes run on a new one.
            queue.overdue, self._thread = work, _pass_thread()
            self._scheduler.abort(queue.jobs, queue.timed_out())
        elif error := outputs.exception():
            self._scheduler.fail(batch, error)
        else:
            self._scheduler.finish(batch, outputs.result())


def _pass_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="forward")
