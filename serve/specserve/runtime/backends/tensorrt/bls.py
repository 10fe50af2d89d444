"""Calls Triton's models from inside the server (BLS), for answers that come in one response.

Nothing may be streamed this way, because Triton's Python backend then takes three locks in a cycle. A thread that wakes
to read a stream holds that stream's lock and waits for the GIL. The thread that brings its next response holds the lock
of all streams and waits for that one. A thread whose own call has just returned holds the GIL and waits for the lock of
all streams. A call with one response has it before its reader starts, so that reader never waits.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ...api.tensor_cache import TensorCache
from . import requests
from .hosting import calling_threads
from .requests import Tensors

log = logging.getLogger(__name__)

# Triton drops its reference to a decoupled call's responses on a thread without the GIL. If that were the last,
# freeing them would corrupt the heap, or in later releases deadlock. So we keep ours for this many more calls.
_RETIRED_CALLS = 128
_CHECK_SECONDS = 0.25
# An abandoned call is stopped only after this long. Most end sooner, and a stop that overtook its call would be lost.
_STOP_SECONDS = 0.05

Result = TypeVar("Result")


class Callee(Protocol):
    name: str
    is_decoupled: bool

    def failure_after(self, since: float) -> Exception | None:
        """The error for a call that has waited since then, if the engine has been silent for too long."""


@dataclass(eq=False)
class Wait:
    """Something on the event loop that is waiting for an engine."""

    callee: Callee
    since: float
    give_up: Callable[[Exception], None]
    call_id: str | None = None  # of the BLS call that is running for it


_Job = tuple[Wait, Coroutine[Any, Any, Any], asyncio.Future[Any]]


class Bls:
    """A BLS call blocks and has no timeout, so each runs on a thread that can be abandoned.

    Waking a thread is a large part of a call's cost. So a thread is given a whole coroutine, and makes all of that
    one's calls in a row. It takes them from a plain queue, which needs no second future and no locks for each.
    """

    def __init__(self, triton: Any, slots: int) -> None:
        self.slots = slots
        self.waits: set[Wait] = set()
        self._triton, self._most_threads = triton, calling_threads(slots)
        self._memory = triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished, self._local = 0, threading.local()
        self._threads: list[threading.Thread] = []
        self._timer: asyncio.TimerHandle | None = None
        self._retired: deque[Any] = deque(maxlen=_RETIRED_CALLS)
        self._stops = ThreadPoolExecutor(1, "bls-stop")  # Calls that hang cannot block it.

    async def run(self, callee: Callee, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine that waits for nothing but `execute`. If the caller leaves, its call is stopped."""
        outcome: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        wait = self.watch(callee, outcome.set_exception)
        self._unfinished += 1
        if len(self._threads) < min(self._unfinished, self._most_threads):
            self._threads.append(thread := threading.Thread(target=self._serve, name="bls", daemon=True))
            thread.start()
        self._jobs.put((wait, work, outcome))
        try:
            return await outcome
        finally:
            self.waits.discard(wait)
            if wait.call_id:
                outcome.get_loop().call_later(_STOP_SECONDS, self._stop_if_running, wait)

    def execute(self, callee: Callee, tensors: Tensors, call_id: str) -> list[int]:
        """Make one call, from inside `run`."""
        wait: Wait = self._local.wait
        wait.since, wait.callee, wait.call_id = time.monotonic(), callee, call_id
        try:
            self._check_wanted(wait)
            tokens = self._exec(callee, self._local.tensors.convert(tensors), call_id)
        finally:
            wait.call_id = None
        self._check_wanted(wait)
        return tokens

    def watch(self, callee: Callee, give_up: Callable[[Exception], None]) -> Wait:
        """`give_up` is called if the engine stays silent. The caller takes the result out of `waits` at its end."""
        self.waits.add(wait := Wait(callee, time.monotonic(), give_up))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_waits)
        return wait

    def close(self) -> None:
        """Triton's tensors must be freed while its shared memory is still there."""
        deadline = time.monotonic() + 1
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        self._retired.clear()

    def _check_waits(self) -> None:
        for wait in list(self.waits):
            if error := wait.callee.failure_after(wait.since):
                self.waits.discard(wait)
                with suppress(asyncio.InvalidStateError):  # It has just ended in another way.
                    wait.give_up(error)
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_waits) if self.waits else None

    def _check_wanted(self, wait: Wait) -> None:
        if wait not in self.waits:
            raise asyncio.CancelledError

    def _serve(self) -> None:
        self._local.tensors = TensorCache(self._triton)
        while self._do(self._jobs.get()):
            pass
        del self._local.tensors

    def _do(self, job: _Job | None) -> bool:
        if job is None:
            return False
        self._local.wait, work, outcome = job
        try:
            work.send(None)
            raise AssertionError("A coroutine waited for the event loop on another thread.")
        except StopIteration as end:
            settle, value = outcome.set_result, end.value
        except (Exception, asyncio.CancelledError) as error:
            settle, value = outcome.set_exception, error
        self._local.tensors.forget_recent()
        with suppress(RuntimeError):  # The event loop has closed.
            outcome.get_loop().call_soon_threadsafe(self._finish, outcome, settle, value)
        return True

    def _finish(self, outcome: asyncio.Future[Any], settle: Callable[[Any], None], value: Any) -> None:
        self._unfinished -= 1
        if not outcome.done():
            settle(value)

    def _stop_if_running(self, wait: Wait) -> None:
        if call_id := wait.call_id:
            self._stops.submit(self._stop, wait.callee, call_id)

    def _stop(self, callee: Callee, call_id: str) -> None:
        try:
            self._exec(callee, TensorCache(self._triton).convert(requests.stop()), call_id)
        except Exception as error:
            log.warning("Could not stop a request in %s: %s", callee.name, error)

    def _exec(self, callee: Callee, inputs: list[Any], call_id: str) -> list[int]:
        response = self._triton.InferenceRequest(
            model_name=callee.name,
            request_id=call_id,
            inputs=inputs,
            requested_output_names=requests.OUTPUTS,
            preferred_memory=self._memory,
        ).exec(callee.is_decoupled)
        if callee.is_decoupled:
            self._retired.append(response)
            response = next(response)
        if response.has_error():
            raise RuntimeError(response.error().message())
        return requests.tokens_in({tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()})
