"""Receives and parses request bodies, within a time limit for each and a budget of memory for all."""

import asyncio
import gc
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ...runtime.api.errors import brief
from ...runtime.api.limits import JsonLimit, count_marks
from ...runtime.api.tasks import LARGE_BYTES, offload
from ..errors import ApiError, too_large
from ..limits import MAX_FLOATS, MAX_NUMBER_LENGTH, MIN_BODY_BYTES_PER_SECOND, Limits

_SHARE = "specserve.share"
_BYTES_PER_VALUE = 48
_DIGITS_TO_ZEROS = bytes.maketrans(b"-123456789", b"0" * 10)
_LONG_NUMBER = b"0" * (MAX_NUMBER_LENGTH + 1)
_ADVICE = "Every field counts, at any depth. Send less, and leave out what the model does not read."


@dataclass
class _Share:
    """The bytes of the budget that one request holds."""

    size: int = 0


class BodyReader:
    def __init__(self, max_body_bytes: int, limits: Limits) -> None:
        self._max_body_bytes, self._limits = max_body_bytes, limits
        self._held = 0

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Free a request's share of the budget only once it has been answered, since it keeps its prompt that long."""

        async def sharing(scope: Scope, receive: Receive, send: Send) -> None:
            share = scope[_SHARE] = _Share()
            try:
                await app(scope, receive, send)
            finally:
                self._held -= share.size

        return sharing

    async def read(self, request: Request, limit: JsonLimit) -> tuple[Any, bool]:
        """Return the parsed body, and whether it is large. Only a large body counts against the budget."""
        data = bytes(await self._received(request))
        is_large = len(data) > LARGE_BYTES
        memory = await offload(lambda: parsed_size(data, limit), is_large)
        if is_large:
            self._grow(request.scope[_SHARE], memory)
        return await offload(lambda: parse(data), is_large), is_large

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
            # The allowance is capped, so that a fast start does not pay for a long stall later.
            left = min(left - (time.monotonic() - start) + len(part) / MIN_BODY_BYTES_PER_SECOND, seconds)
            self._check_length(length := len(data) + len(part))
            if length > LARGE_BYTES:
                self._grow(request.scope[_SHARE], length)
            data += part
            if not message.get("more_body"):
                return data

    def _check_length(self, length: int) -> None:
        if length > self._max_body_bytes:
            raise too_large(f"The body is over {self._max_body_bytes} bytes. Send less.")

    def _grow(self, share: _Share, size: int) -> None:
        """Admit a body only if as many bytes stay free as it takes, so that large bodies cannot lock out small ones."""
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


def parsed_size(data: bytes, limit: JsonLimit) -> int:
    """Estimate the memory that the body will take once it is parsed, and refuse one that exceeds the limit."""
    if not json.detect_encoding(data).startswith("utf-8"):  # In UTF-16, half of a character can pass for a quote.
        data = _text(data).encode()
    if excess := limit.excess(data):
        raise too_large(f"The body has {excess}. {_ADVICE}")
    # One emoji makes Python keep four bytes for every character of its string.
    width = 1 if data.isascii() and b"\\u" not in data else 4
    return width * len(data) + _BYTES_PER_VALUE * min(count_marks(data, b",:[{"), limit.values)


def parse(data: bytes) -> Any:
    """Call `parsed_size` first, since its limit is what keeps the parser from holding the GIL for long."""
    floats = itertools.count(1)

    def fraction(text: str) -> float:
        if next(floats) > MAX_FLOATS:
            raise too_large(f"The body has more than {MAX_FLOATS} floating-point numbers. {_ADVICE}")
        if len(text) > MAX_NUMBER_LENGTH:
            raise _too_long(text)
        return float(text)

    text = _text(data)
    # Checking every whole number is slow, so that is done only if there is a long run of digits somewhere.
    whole = _whole if _LONG_NUMBER in text.encode().translate(_DIGITS_TO_ZEROS) else None
    try:
        with _collector_paused():
            return json.loads(text, parse_int=whole, parse_float=fraction)
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """JSON has no cycles, but its many new lists would start several passes over every object in the process."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _text(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_json(error) from error


def _not_json(error: Exception) -> ApiError:
    return ApiError(400, f"The body is not valid JSON: {error}.")


def _whole(text: str) -> int:
    """The time to read or write a whole number grows with the square of its length."""
    if len(text) > MAX_NUMBER_LENGTH:
        raise _too_long(text)
    return int(text)


def _too_long(number: str) -> ApiError:
    return too_large(
        f"The body has the number {brief(number, 20)}, of {len(number)} characters. Use at most {MAX_NUMBER_LENGTH}."
    )
