"""One request on one of Triton's gRPC streams, which is ended in band and never by a reset.

A reset races with the responses that Triton is writing, and can hang or crash the whole server. So the sending side
stays open while the answer comes. To leave early, we send a stop request, half-close, and read to the end in the
background. gRPC's own deadline is a reset too, so callers set it `GRACE_SECONDS` after their own.

The module imports no gRPC, because NVIDIA's image may have none. It is given the channel's method to call.
"""

import asyncio
import atexit
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

GRACE_SECONDS = 30.0
CLOSE_SECONDS = 3.0  # A client that closes waits this long for its stopped streams to end.
_STATUS_SECONDS = 0.05  # After a stream's last response, its status is due within this time.
_READ_AHEAD = 16  # responses; further ones wait in Triton for a slow reader
_REFUSED_STOP = re.compile(r"task is 'stop'|input 'task'")  # An older server can only be stopped by a reset.

# It makes the request that stops a stream's own. Without one, that request must soon end by itself.
_Stop = Callable[[], Any] | None


def is_final(response: Any) -> bool:
    """Whether a response is the last for its request. Triton leaves the flag off the errors of its own frontend."""
    flag = response.infer_response.parameters.get("triton_final_response")
    return bool(response.error_message if flag is None else flag.bool_param)


class AsyncStream:
    def __init__(self, method: Callable[[], Any], request: Any, stop: _Stop, unended: set["AsyncStream"]) -> None:
        """The stream is in `unended` until Triton has ended it, which may be after its caller has left."""
        self._call, self._stop = self._open(method), stop
        self._responses: list[Any] = []
        self._error: Exception | None = None
        self._unanswered = 1  # the requests whose last response has yet to come
        self._loop_is_ending = False
        self._left, self._readable, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._writer = _Lingering(self._write(request), self._outlast_loop)
        self.ended = _Lingering(self._read(), self._outlast_loop)
        unended.add(self)
        self.ended.add_done_callback(lambda _: unended.discard(self))

    async def read(self) -> list[Any]:
        """Wait for responses, and return all that have come. At the end, return none, or raise what ended it."""
        if not (self._responses or self._left.is_set()):
            self._readable.clear()
            await self._readable.wait()
        responses, self._responses = self._responses, []
        self._has_room.set()
        if self._error and not responses:
            raise self._error
        return responses

    def leave(self, error: Exception | None = None) -> None:
        """Stop the request if it is still running. Only the first call counts."""
        if not self._left.is_set():
            self._error = error
            for event in (self._left, self._readable, self._has_room):
                event.set()

    def _open(self, method: Callable[[], Any]) -> Any:
        """grpc.aio starts a task that waits for the first response. Cancelling that one would reset the stream too."""
        loop = asyncio.get_running_loop()
        usual = loop.get_task_factory()
        loop.set_task_factory(lambda _, work, **__: _Lingering(work, self._outlast_loop))  # type: ignore[arg-type]
        try:
            return method()
        finally:
            loop.set_task_factory(usual)

    async def _write(self, request: Any) -> None:
        with suppress(Exception, asyncio.CancelledError):  # The call has ended, and the reader finds out why.
            await self._call.write(request)
            await self._left.wait()
            if self._unanswered and self._stop:
                self._unanswered += 1
                await self._call.write(self._stop())
            await self._call.done_writing()

    async def _read(self) -> None:
        try:
            async for response in self._call:
                self._unanswered -= is_final(response)
                if not self._left.is_set():
                    self._responses.append(response)
                    self._readable.set()
                elif _REFUSED_STOP.search(response.error_message):
                    self._call.cancel()
                if not self._unanswered and self._loop_is_ending:
                    self._outlast_loop()
                elif not self._unanswered:
                    self.leave()
                elif len(self._responses) >= _READ_AHEAD and not self._left.is_set():
                    self._has_room.clear()
                    await self._has_room.wait()
        except Exception as error:
            self.leave(error)
        except asyncio.CancelledError:  # This is how grpc.aio reports a call that was cancelled on this side.
            pass
        self.leave()

    def _outlast_loop(self) -> None:
        """`asyncio.run` is cancelling every task. gRPC's own is among them, so the status will never be reported."""
        self._loop_is_ending = True
        self.leave()
        self.ended.get_loop().call_later(CLOSE_SECONDS if self._unanswered else _STATUS_SECONDS, self._call.cancel)


class _Lingering(asyncio.Task[None]):
    """A task that is only asked to end, because cancelling a read or a write resets the stream."""

    def __init__(self, work: Any, on_cancel: Callable[[], None]) -> None:
        super().__init__(work)
        self._on_cancel = weakref.WeakMethod(on_cancel)  # A cycle would keep a closed channel's connection open.

    def cancel(self, msg: Any = None) -> bool:
        if not self.done() and (on_cancel := self._on_cancel()):
            on_cancel()
        return False


async def close_async_streams(streams: Collection[AsyncStream]) -> None:
    for stream in streams:
        stream.leave()
    if streams:
        await asyncio.wait([stream.ended for stream in streams], timeout=CLOSE_SECONDS)


class BlockingStream:
    """A thread reads the responses, so that neither a timeout nor Ctrl-C can interrupt a read."""

    def __init__(
        self, method: Callable[..., Any], request: Any, stop: _Stop, seconds: float, unended: set["BlockingStream"]
    ) -> None:
        """After `seconds`, the request is stopped even if nobody is reading."""
        self._deadline = time.monotonic() + seconds
        # The garbage collector may call `leave` at any point, and only these queues are safe to use from there.
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._leaving: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_left = self._is_answered = False
        self._call = method(self._requests(request, stop))
        self.ended = threading.Event()
        unended.add(self)
        _OPEN.add(self)
        threading.Thread(target=self._read, args=(unended,), name="specserve-stream", daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        """Yield the responses. Raise what ended the stream, which is TimeoutError if its time ran out."""
        while True:
            try:
                item = self._responses.get(timeout=self._remaining)
            except queue.Empty:
                raise TimeoutError from None
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item

    def leave(self, error: Exception | None = None) -> None:
        """Stop the request if it is still running."""
        self._has_left = True
        self._responses.put(error)
        self._leaving.put(None)

    @property
    def _remaining(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _requests(self, request: Any, stop: _Stop) -> Iterator[Any]:
        yield request
        try:
            self._leaving.get(timeout=self._remaining)
        except queue.Empty:
            self.leave(TimeoutError())
        if stop and not self._is_answered:
            yield stop()

    def _read(self, unended: set["BlockingStream"]) -> None:
        try:
            for response in self._call:
                if not self._has_left:
                    self._is_answered = is_final(response)
                    self._responses.put(response)
                    if self._is_answered:
                        self.leave()
                elif _REFUSED_STOP.search(response.error_message):
                    self._call.cancel()
        except Exception as error:
            self.leave(error)
        self.leave()
        unended.discard(self)
        _OPEN.discard(self)
        self.ended.set()


def close_blocking_streams(streams: Iterable[BlockingStream]) -> None:
    streams, deadline = list(streams), time.monotonic() + CLOSE_SECONDS
    for stream in streams:
        stream.leave()
    for stream in streams:
        stream.ended.wait(deadline - time.monotonic())


_OPEN: set[BlockingStream] = set()
atexit.register(close_blocking_streams, _OPEN)  # A process that ends drops its connections, which resets their streams.
