"""Calls to a decoupled Triton model from inside the server, made to behave like async generators."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..errors import ServerError
from . import requests
from .requests import Tensors

log = logging.getLogger(__name__)

_Item = list[int] | Exception | None  # None ends the stream


class EngineModel:
    """A BLS call blocks and has no timeout, so each runs in a thread that can be abandoned."""

    def __init__(self, triton: Any, name: str, concurrency: int, timeout: float) -> None:
        """`timeout` is the seconds to wait for each response."""
        self._triton = triton
        self._name = name
        self._timeout = timeout
        # Pools of its own: an engine that hangs must not take another's threads, or those that stop it.
        self._calls = ThreadPoolExecutor(4 * concurrency, thread_name_prefix=name)
        self._stops = ThreadPoolExecutor(concurrency, thread_name_prefix=f"{name}-stop")

    async def call(self, tensors: Tensors) -> AsyncGenerator[list[int], None]:
        """Yield the tokens of each response. Leaving early stops the request in the engine."""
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
                if isinstance(item, Exception):
                    raise self._failure(item) from item
                yield item
        finally:
            if not call.over and not task.cancel():
                call.abandoned = True
                self._stops.submit(self._stop, call)

    def _run(self, call: "_Call", tensors: Tensors) -> None:
        last: _Item = None
        try:
            for response in self._execute(tensors, call.id):
                if response.has_error():
                    raise RuntimeError(response.error().message())
                if call.abandoned and not call.stopped_again:
                    call.stopped_again = True  # the first stop may have overtaken the request
                    self._stops.submit(self._stop, call)
                outputs = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
                # A stream may end with an empty response.
                if outputs and (length := outputs["sequence_length"].item()):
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

    def _execute(self, tensors: Tensors, request_id: str) -> Any:
        triton = self._triton
        return triton.InferenceRequest(
            model_name=self._name,
            request_id=request_id,
            inputs=[triton.Tensor(name, value) for name, value in tensors.items()],
            requested_output_names=["output_ids", "sequence_length"],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec(decoupled=True)

    def _failure(self, error: Exception) -> ServerError:
        if isinstance(error, TimeoutError):
            message = f"The engine {self._name} gave no answer in {self._timeout:g} s."
            log.error(message)
            return ServerError(message)
        log.error("The engine %s failed: %s", self._name, error)  # its words hold paths of the server
        return ServerError(f"The engine {self._name} failed. See the server's log.")


class _Call:
    def __init__(self, deliver: Callable[[_Item], object]) -> None:
        self.id = uuid.uuid4().hex  # the backend does not check that ids are unique
        self.deliver = deliver
        self.over = self.abandoned = self.stopped_again = False
