"""Calls an engine's Triton model from inside the server (BLS), for answers that come in one response.

Nothing may be streamed this way, because Triton's Python backend then takes three locks in a cycle. A thread that wakes
to read a stream holds that stream's lock and waits for the GIL. The thread that brings its next response holds the lock
of all streams and waits for that one. A thread whose own call has just returned holds the GIL and waits for the lock of
all streams. A call with one response has it before its reader starts, so that reader never waits.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from . import requests
from .requests import Tensors

log = logging.getLogger(__name__)

_RETIRED_SECONDS = 2.0


class BlsCaller:
    """A BLS call blocks and has no timeout, so each runs in a thread that can be abandoned."""

    def __init__(self, triton: Any, name: str, concurrency: int, is_decoupled: bool) -> None:
        self._triton, self._name, self._is_decoupled = triton, name, is_decoupled
        self._memory = triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0)
        self._retired: deque[tuple[float, Any]] = deque()
        self._retiring = threading.Lock()
        # With separate pools, calls that hang cannot block another engine's calls, or the calls that stop them.
        self._calls = ThreadPoolExecutor(4 * concurrency, thread_name_prefix=name)
        self._stops = ThreadPoolExecutor(concurrency, thread_name_prefix=f"{name}-stop")

    async def fetch(self, tensors: Tensors, call_id: str, answer: asyncio.Future[list[int]]) -> list[int]:
        """Wait for `answer`. If the caller cancels or fails it first, the call is stopped in the engine."""
        running = self._calls.submit(self._run, tensors, call_id, answer)
        try:
            return await answer
        except (asyncio.CancelledError, TimeoutError):
            if not running.cancel() and not running.done():
                self._stops.submit(self._stop, call_id)
            raise

    def _run(self, tensors: Tensors, call_id: str, answer: asyncio.Future[list[int]]) -> None:
        outcome: list[int] | Exception
        try:
            outcome = requests.tokens_in({each.name(): each.as_numpy() for each in self._execute(tensors, call_id)})
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # The event loop has closed.
            answer.get_loop().call_soon_threadsafe(settle, answer, outcome)

    def _stop(self, call_id: str) -> None:
        try:
            self._execute(requests.stop(), call_id)
        except Exception as error:
            log.warning("Could not stop a request in %s: %s", self._name, error)

    def _execute(self, tensors: Tensors, call_id: str) -> list[Any]:
        triton = self._triton
        response = triton.InferenceRequest(
            model_name=self._name,
            request_id=call_id,
            inputs=[triton.Tensor(name, value) for name, value in tensors.items()],
            requested_output_names=requests.OUTPUTS,
            preferred_memory=self._memory,
        ).exec(decoupled=self._is_decoupled)
        if self._is_decoupled:
            self._retire(response)
            response = next(response)
        if response.has_error():
            raise RuntimeError(response.error().message())
        return list(response.output_tensors())

    def _retire(self, responses: Any) -> None:
        """Keep a decoupled call's iterator for a while, so that our reference is the last one.

        Triton drops its own reference on a thread that does not hold the GIL. Were that the last,
        the responses' numpy arrays would be freed there, which corrupts Python's heap.
        """
        now = time.monotonic()
        with self._retiring:
            self._retired.append((now, responses))
            while self._retired[0][0] < now - _RETIRED_SECONDS:
                self._retired.popleft()


def settle(answer: asyncio.Future[list[int]], outcome: list[int] | Exception) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
