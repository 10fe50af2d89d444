"""An engine's Triton model as the loop calls it: whole answers over BLS, and streams over Triton's gRPC port."""

import itertools
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Coroutine
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api.errors import ServerError
from ...api.streams import is_final
from .bls import Bls, Result
from .requests import Tensors, scalar

if TYPE_CHECKING:
    from .streaming import Streamer

log = logging.getLogger(__name__)

WHOLE_RUN = 16  # If a run cannot be streamed, at most this many of its tokens are fetched, and they come together.
_UNREACHABLE_SECONDS = 60.0  # After the port has failed, runs are fetched whole for this long.


class EngineModel:
    def __init__(
        self, name: str, is_decoupled: bool, bls: Bls, streamer: "Streamer | None", timeout: float, cooldown: float
    ) -> None:
        """A call fails if the engine is silent for `timeout` seconds. For `cooldown` more, new calls fail at once."""
        self.name, self.is_decoupled, self._bls, self._streamer = name, is_decoupled, bls, streamer
        self._timeout, self._cooldown = timeout, cooldown
        self._last_heard = self._cooldown_ends = self._port_rests_until = 0.0
        self._unanswered: set[str] = set()
        # Anyone who may call the server can stop an engine's request by its id, so ids must not be guessable.
        self._ids = map(f"{secrets.token_hex(16)}-{{}}".format, itertools.count())

    @property
    def streams(self) -> bool:
        return self._streamer is not None and time.monotonic() >= self._port_rests_until

    def on_thread(self, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
        """Every `fetch` must be inside such a coroutine, which may call the other engine too."""
        return self._bls.run(self, work)

    async def fetch(self, tensors: Tensors) -> list[int]:
        """This blocks its thread until the whole answer has come."""
        if self._cooldown and self._is_resting():
            raise ServerError(f"The engine {self.name} is not being called, after it gave no answer.")
        self._unanswered.add(call_id := next(self._ids))
        try:
            tokens = self._bls.execute(self, tensors, call_id)
        except Exception as error:
            raise self._failure(error) from error
        finally:
            self._unanswered.remove(call_id)
        self._last_heard = time.monotonic()
        return tokens

    async def stream(self, tensors: Tensors) -> AsyncGenerator[list[int], None]:
        """Yield the tokens as they come, or without a port only the first WHOLE_RUN. Leaving early stops the call."""
        if self._streamer and self.streams:
            try:
                async with aclosing(self._streamed(self._streamer, tensors)) as parts:
                    async for part in parts:
                        yield part
                return
            except _PortFailed as error:
                self._port_rests_until = time.monotonic() + _UNREACHABLE_SECONDS
                log.warning("Triton's gRPC port failed, so plain decoding comes in bursts for a minute: %s", error)
        count = scalar(min(tensors["request_output_len"].item(), WHOLE_RUN), np.int32)
        yield await self.on_thread(self.fetch(tensors | {"request_output_len": count}))

    def failure_after(self, since: float) -> ServerError | None:
        """While the engine is answering other calls, one that waits is only queued."""
        if time.monotonic() < max(since, self._last_heard) + self._timeout:
            return None
        self._cooldown_ends = time.monotonic() + self._cooldown
        log.error(message := f"The engine {self.name} gave no answer in {self._timeout:g} s.")
        return ServerError(message)

    async def _streamed(self, streamer: "Streamer", tensors: Tensors) -> AsyncGenerator[list[int], None]:
        stream, has_begun = streamer.open(tensors | {"streaming": scalar(True, np.bool_)}, next(self._ids)), False
        wait = self._bls.watch(self, stream.leave)
        try:
            while responses := await stream.read():
                has_begun, self._last_heard = True, time.monotonic()
                if is_over := is_final(responses[-1]):  # The caller may wait for KV room before it reads on.
                    self._bls.waits.discard(wait)
                # Responses that have piled up go on as one, so a busy server does less for each token.
                if tokens := [token for response in responses for token in streamer.tokens_in(response)]:
                    yield tokens
                if is_over:
                    return
            raise RuntimeError("Triton ended the stream before its last response.")
        except (streamer.PortError, RuntimeError) as error:
            is_the_ports = isinstance(error, streamer.PortError) and not has_begun
            raise (_PortFailed(error) if is_the_ports else self._failure(error)) from error
        finally:
            self._bls.waits.discard(wait)
            stream.leave()

    def _is_resting(self) -> bool:
        """Calls that an engine never answers keep their threads, and must leave enough of them for the other engine."""
        return time.monotonic() < self._cooldown_ends or len(self._unanswered) > self._bls.slots

    def _failure(self, error: Exception) -> ServerError:
        log.error("The engine %s failed: %s", self.name, error)  # The engine's message may hold the server's paths.
        return ServerError(f"The engine {self.name} failed. See the server's log.")


class _PortFailed(Exception):
    """A stream could not be started."""
