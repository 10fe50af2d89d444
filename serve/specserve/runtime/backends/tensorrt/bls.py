"""Calls to a decoupled Triton model from inside the server, made to behave like async generators."""

import asyncio
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...api.errors import ServerError
from . import requests
from .requests import Tensors

log = logging.getLogger(__name__)

_RETIRED_SECONDS = 2.0

_Item = list[int] | Exception | None  # None ends the stream


class EngineModel:
    """A BLS call blocks and has no timeout, so each runs in a thread that can be abandoned."""

    def __init__(self, triton: Any, name: str, concurrency: int, timeout: float, cooldown: float = 0) -> None:
        """A call fails if the engine is silent for `timeout` seconds. For `cooldown` more, new calls fail at once."""
        self._triton = triton
        self._name = name
        self._timeout = timeout
        self._cooldown = cooldown
        self._last_heard = self._cooldown_ends = 0.0
        self._retired: deque[tuple[float, Any]] = deque()
        self._retiring = threading.Lock()
        # With separate pools, calls that hang cannot block another engine's calls, or the calls that stop them.
        self._calls = ThreadPoolExecutor(4 * concurrency, thread_name_prefix=name)
        self._stops = ThreadPoolExecutor(concurrency, thread_name_prefix=f"{name}-stop")

    async def call(self, tensors: Tensors) -> AsyncGenerator[list[int], None]:
        """Yield the tokens of each response. Leaving early stops the request in the engine."""
        if time.monotonic() < self._cooldown_ends:
            raise ServerError(f"The engine {self._name} is not being called, after it gave no answer.")
        loop = asyncio.get_running_loop()
        items: asyncio.Queue[_Item] = asyncio.Queue()
        call = _Call(lambda item: loop.call_soon_threadsafe(items.put_nowait, item))
        task = self._calls.submit(self._run, call, tensors)
        try:
            while True:
                timer = loop.call_later(self._timeout, items.put_nowait, TimeoutError())
                try:
                    item = await items.get()
                finally:
                    timer.cancel()
                if item is None:
                    return
                if isinstance(item, TimeoutError) and time.monotonic() - self._last_heard < self._timeout:
                    continue  # The engine is answering other calls, so this one is only queued.
                if isinstance(item, Exception):
                    raise self._failure(item) from item
                yield item
        finally:
            if not call.over and not task.cancel():
                call.abandoned = True
                self._stops.submit(self._stop, call)

    def _run(self, call: "_Call", tensors: Tensors) -> None:
        last: _Item = None
        awaited = tensors["request_output_len"].item() if tensors.get("streaming") else 0
        try:
            for response in self._execute(tensors, call.id):
                self._last_heard = time.monotonic()
                if response.has_error():  # The stream must still be read to its end.
                    last = RuntimeError(response.error().message())
                    continue
                if call.abandoned and not call.stopped_again:
                    call.stopped_again = True  # The first stop may have reached the engine before the request did.
                    self._stops.submit(self._stop, call)
                outputs = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
                # A stream may end with an empty response.
                if outputs and (length := outputs["sequence_length"].item()):
                    awaited -= length
                    call.over = awaited <= 0  # Once every token has come, a caller that leaves need not stop it.
                    call.deliver(outputs["output_ids"][0, 0, :length].tolist())
        except Exception as error:
            last = error
        call.over = True
        with suppress(RuntimeError):  # the event loop has closed
            call.deliver(last)

    def _stop(self, call: "_Call") -> None:
        try:
            for _ in self._execute(requests.stop(), call.id):
                pass
        except Exception as error:
            log.warning("Could not stop a request in %s: %s", self._name, error)

    def _execute(self, tensors: Tensors, request_id: str) -> Iterator[Any]:
        triton = self._triton
        responses = triton.InferenceRequest(
            model_name=self._name,
            request_id=request_id,
            inputs=[triton.Tensor(name, value) for name, value in tensors.items()],
            requested_output_names=["output_ids", "sequence_length"],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec(decoupled=True)
        try:
            yield from responses
        finally:
            self._retire(responses)

    def _retire(self, responses: Any) -> None:
        """Keep a finished iterator for a while, so that our reference is the last one.

        Triton drops its own reference on a thread that does not hold the GIL. Were that the last,
        the responses' numpy arrays would be freed there, which corrupts Python's heap.
        """
        now = time.monotonic()
        with self._retiring:
            self._retired.append((now, responses))
            while self._retired[0][0] < now - _RETIRED_SECONDS:
                self._retired.popleft()

    def _failure(self, error: Exception) -> ServerError:
        if isinstance(error, TimeoutError):
            self._cooldown_ends = time.monotonic() + self._cooldown
            message = f"The engine {self._name} gave no answer in {self._timeout:g} s."
            log.error(message)
            return ServerError(message)
        log.error("The engine %s failed: %s", self._name, error)  # The engine's message may hold the server's paths.
        return ServerError(f"The engine {self._name} failed. See the server's log.")


class _Call:
    def __init__(self, deliver: Callable[[_Item], object]) -> None:
        self.id = uuid.uuid4().hex  # The backend does not check that ids are unique.
        self.deliver = deliver
        self.over = self.abandoned = self.stopped_again = False
