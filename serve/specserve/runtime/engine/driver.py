"""Connects the scheduler to an event loop, which must stay free for requests while a pass runs.

Most passes run on a thread. A runner that only launches work on a device is driven from the loop itself. A thread
would have to win the GIL from the loop for each launch, while the device stood idle.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from ..api.tokens import TokenChunk, TokenRequest, TokenSource
from ..speculation.loop import SpeculativeLoop
from .jobs import Batch
from .runner import Output
from .scheduler import Scheduler

_POLL_SECONDS = 0.1  # A longer pass is left to a thread, so that it can time out.
_IDLE_SECONDS = 0.002  # between two looks for work, while every running request has stepped aside


class LocalSource(TokenSource):
    def __init__(self, loop: SpeculativeLoop, scheduler: Scheduler) -> None:
        self._loop = loop
        self._scheduler = scheduler
        self._thread = _pass_thread()
        self._stepping: asyncio.Task[None] | None = None
        self._undelivered: list[tuple[asyncio.Queue[TokenChunk | None], TokenChunk | None]] = []

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """The engine does not wait for the caller, so one more pass may run for a request that has left."""
        rounds, chunks = self._loop.generate(request), asyncio.Queue[TokenChunk | None]()
        event_loop = asyncio.get_running_loop()

        def deliver(chunk: TokenChunk | None) -> None:
            # Callers are woken only after the next pass has been started, so that a GPU does not wait for that.
            if not self._undelivered:
                event_loop.call_soon(self._wake_callers)
            self._undelivered.append((chunks, chunk))

        async def speculate() -> None:
            async with aclosing(rounds):
                async for chunk in rounds:
                    deliver(chunk)

        result = self._scheduler.add(speculate(), request)
        result.add_done_callback(lambda _: deliver(None))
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

    def _wake_callers(self) -> None:
        ready, self._undelivered = self._undelivered, []
        for chunks, chunk in ready:
            chunks.put_nowait(chunk)

    async def _step_while_busy(self) -> None:
        try:
            while (batch := self._scheduler.schedule()) or self._scheduler.has_aside:
                if batch is None:
                    await asyncio.sleep(_IDLE_SECONDS)
                else:
                    await (self._poll(batch) if batch.queue.runner.is_asynchronous else self._run(batch, batch.run))
        finally:  # If this task is cancelled or fails, no request is left waiting for it.
            self._scheduler.cancel_all()

    async def _poll(self, batch: Batch) -> None:
        launched, outputs = batch.queue.runner.launch(batch.segments), None
        try:
            while time.perf_counter() - batch.started < _POLL_SECONDS:
                next(launched)
                await asyncio.sleep(0)
        except StopIteration as stop:
            outputs = stop.value
        except Exception as error:
            return self._scheduler.fail(batch, error)
        if outputs is None:
            return await self._run(batch, lambda: _finished(launched))
        return self._finish(batch, outputs)

    async def _run(self, batch: Batch, run: Callable[[], list[Output]]) -> None:
        queue, work = batch.queue, self._thread.submit(run)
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
            self._finish(batch, outputs.result())

    def _finish(self, batch: Batch, outputs: list[Output]) -> None:
        self.last_pass_at = time.monotonic()
        self._scheduler.finish(batch, outputs)


def _finished(launched: Generator[None, None, list[Output]]) -> list[Output]:
    try:
        while True:
            next(launched)
            time.sleep(0.001)
    except StopIteration as stop:
        return list(stop.value)


def _pass_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="forward")
