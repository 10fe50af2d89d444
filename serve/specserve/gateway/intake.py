"""Receives bodies, within a time limit for each and a budget of memory for all."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ..runtime.api.errors import brief
from ..runtime.api.json_size import JsonLimit
from ..runtime.api.large_work import by_size
from .errors import ApiError, too_large
from .limits import MIN_BODY_BYTES_PER_SECOND, SMALL_BODY_BYTES, Limits
from .parsing import measured, parsed

_SHARE = "specserve.share"


@dataclass
class _Share:
    """What one request holds of the budget."""

    size: int = 0


class Intake:
    def __init__(self, max_body_bytes: int, limits: Limits) -> None:
        self._max_body_bytes, self._limits = max_body_bytes, limits
        self._held = 0

    def around(self, app: ASGIApp) -> ASGIApp:
        """A request keeps its prompt until it has been answered, so it keeps its share for as long."""

        async def sharing(scope: Scope, receive: Receive, send: Send) -> None:
            share = scope[_SHARE] = _Share()
            try:
                await app(scope, receive, send)
            finally:
                self._held -= share.size

        return sharing

    async def read(self, request: Request, limit: JsonLimit) -> tuple[Any, int]:
        """The parsed body, and its length in bytes."""
        data = bytes(await self._received(request))
        memory = await by_size(len(data), lambda: measured(data, limit))
        if len(data) > SMALL_BODY_BYTES:
            self._grow(request.scope[_SHARE], memory)
        return await by_size(len(data), lambda: parsed(data)), len(data)

    async def _received(self, request: Request) -> bytearray:
        self._check_length(_declared_length(request))
        data = bytearray()
        left = seconds = self._limits.body_seconds
        while True:
            start = time.monotonic()
            try:
                message = await asyncio.wait_for(request.receive(), left)
            except asyncio.TimeoutError:
                raise ApiError(
                    408,
                    f"After {len(data)} bytes, the body was {seconds:g} seconds late. "
                    f"Send it again, at {MIN_BODY_BYTES_PER_SECOND} bytes a second or more.",
                    code="request_timeout",
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            part = message.get("body", b"")
            # A fast start earns no time for a stall later on.
            left = min(left - (time.monotonic() - start) + len(part) / MIN_BODY_BYTES_PER_SECOND, seconds)
            self._check_length(length := len(data) + len(part))
            if length > SMALL_BODY_BYTES:
                self._grow(request.scope[_SHARE], length)
            data += part
            if not message.get("more_body"):
                return data

    def _check_length(self, length: int) -> None:
        if length > self._max_body_bytes:
            raise too_large(f"The body is over {self._max_body_bytes} bytes. Send less.")

    def _grow(self, share: _Share, size: int) -> None:
        """A body must leave as much as it takes, so that large ones never use up the room for smaller ones."""
        others, budget = self._held - share.size, self._limits.body_memory_bytes
        if others and others + 2 * size > budget:
            raise ApiError(
                429,
                f"The gateway has {budget} bytes for the bodies of all requests, and too few are free for this one. "
                "Try again, or send less.",
                code="rate_limit_exceeded",
            )
        self._held, share.size = others + size, size


def _declared_length(request: Request) -> int:
    given = request.headers.get("content-length", "0")
    if not (given.isascii() and given.isdigit() and len(given) <= 20):
        raise ApiError(400, f"Content-Length is {brief(given)}, but must be the number of bytes in the body.")
    return int(given)
