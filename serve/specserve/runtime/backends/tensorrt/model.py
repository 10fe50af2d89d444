"""An engine's Triton model as the loop calls it: whole answers over BLS, and streams over Triton's gRPC port."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...api.errors import ServerError
from ...api.streams import is_final
from .bls import BlsCaller, settle
from .requests import Tensors, scalar

if TYPE_CHECKING:
    from .streaming import Streamer

log = logging.getLogger(__name__)

WHOLE_RUN = 16  # If a run cannot be streamed, at most this many of its tokens are fetched, and they come together.
_UNREACHABLE_SECONDS = 60.0  # After the port has failed, runs are fetched whole for this long.


class EngineModel:
    def __init__(
        self, name: str, caller: BlsCaller, streamer: "Streamer | None", timeout: float, cooldown: float = 0
    ) -> None:
        """A call fails if the engine is silent for `timeout` seconds. For `cooldown` more, new calls fail at once."""
        self._name, self._caller, self._streamer = name, caller, streamer
        self._timeout, self._cooldown = timeout, cooldown
        self._last_heard = self._cooldown_ends = self._port_rests_until = 0.0
        # Anyone who may call the server can stop an engine's request by its id, so ids must not be guessable.
        self._ids = map(f"{secrets.token_hex(16)}-{{}}".format, itertools.count())

    @property
    def streams(self) -> bool:
        return self._streamer is not None and time.monotonic() >= self._port_rests_until

    async def call(self, tensors: Tensors) -> AsyncGenerator[list[int], None]:
        """Yield the tokens as they come. Leaving early stops the request in the engine.

        A call that has the `streaming` tensor may end after WHOLE_RUN tokens, however many it asks for.
        """
        if time.monotonic() < self._cooldown_ends:
            raise ServerError(f"The engine {self._name} is not being called, after it gave no answer.")
        try:
            if "streaming" in tensors:
                async with aclosing(self._run(tensors)) as parts:
                    async for part in parts:
                        yield part
            else:
                yield await self._fetch(tensors)
        except Exception as error:
            raise self._failure(error) from error

    async def _run(self, tensors: Tensors) -> AsyncGenerator[list[int], None]:
        if self._streamer and self.streams:
            stream, has_begun = self._streamer.open(tensors, next(self._ids)), False
            try:
                with self._patience(stream.leave):
                    while responses := await stream.read():
                        has_begun, self._last_heard = True, time.monotonic()
                        # Responses that have piled up go on as one, so a busy server does less for each token.
                        if tokens := [token for each in responses for token in self._streamer.tokens_in(each)]:
                            yield tokens
                        if is_final(responses[-1]):
                            return
                raise RuntimeError("Triton ended the stream before its last response.")
            except self._streamer.PortError as error:
                if has_begun:
                    raise
                self._port_rests_until = time.monotonic() + _UNREACHABLE_SECONDS
                log.warning("Triton's gRPC port failed, so plain decoding comes in bursts for a minute: %s", error)
            finally:
                stream.leave()
        count = scalar(min(tensors["request_output_len"].item(), WHOLE_RUN), np.int32)
        yield await self._fetch(tensors | {"streaming": scalar(False, np.bool_), "request_output_len": count})

    async def _fetch(self, tensors: Tensors) -> list[int]:
        answer = asyncio.get_running_loop().create_future()
        with self._patience(partial(settle, answer)):
            tokens = await self._caller.fetch(tensors, next(self._ids), answer)
        self._last_heard = time.monotonic()
        return tokens

    @contextmanager
    def _patience(self, give_up: Callable[[Exception], None]) -> Iterator[None]:
        """While the engine is answering other calls, this one is only queued, and goes on waiting."""

        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := self._last_heard + self._timeout - time.monotonic()) > 0:
                timer = loop.call_later(left, check)
            else:
                give_up(TimeoutError())

        timer = loop.call_later(self._timeout, check)
        try:
            yield
        finally:
            timer.cancel()

    def _failure(self, error: Exception) -> ServerError:
        if isinstance(error, TimeoutError):
            self._cooldown_ends = time.monotonic() + self._cooldown
            message = f"The engine {self._name} gave no answer in {self._timeout:g} s."
            log.error(message)
            return ServerError(message)
        log.error("The engine %s failed: %s", self._name, error)  # The engine's message may hold the server's paths.
        return ServerError(f"The engine {self._name} failed. See the server's log.")
