"""One request for text, from its first chunk to its last, or to the caller's going away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, drop_tracebacks
from ..runtime.api.large_work import by_size
from ..runtime.api.results import Chunk, ModelInfo
from ..runtime.api.tasks import run_together
from .answers import fetch_answers
from .echo import with_end_token
from .encoding import encoded
from .errors import ApiError, translated
from .fields import Json
from .middleware import request_id
from .requests import Completion
from .responses import ApiResponse
from .settings import honours

log = logging.getLogger("specserve.gateway")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """Writes the chunks of a request's choices in the form of one API."""

    @property
    def backlog(self) -> int: ...

    def add(self, index: int, chunk: Chunk) -> None: ...

    def whole(self) -> Json: ...

    def events(self, index: int) -> Iterator[bytes]: ...

    def last_events(self) -> Iterator[bytes]: ...

    def failure_events(self, error: ApiError) -> Iterator[bytes]: ...


def json_response(data: Json, status: int = 200, headers: dict[str, str] | None = None, size: int = 0) -> Response:
    return Response(encoded(data, size), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return json_response(error.body, error.status, headers)


def reported(error: SpecserveError, names: dict[str, str] | None = None, request_id: str = "") -> ApiError:
    told = translated(error, names)
    if told.status >= 500:
        log.warning("%s%s", request_id and f"{request_id}: ", error)
    return told


class Exchange(Response):
    """The status line is sent with the first chunk, so that a refused stream still gets an error status."""

    def __init__(self, client: AsyncClient, request: Completion, info: ModelInfo, writer: Writer | None = None) -> None:
        super().__init__()
        self._client, self._request = client, request
        self._response: Writer = writer or ApiResponse(request, request.model or info.name)
        # Where all callers share one cache, the count would tell each how much of another's prompt it had guessed.
        self._tells_cached_tokens = honours(info, "cache_salt")
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await run_together(self._respond(scope, receive, send), disconnection(), until=asyncio.FIRST_COMPLETED)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        try:
            await self._generate(write)
        except SpecserveError as error:
            told = reported(error, self._request.names, request_id(scope))
            drop_tracebacks(error)
            if self._streaming:
                await write(await self._joined(self._response.failure_events(told)), more=False)
            else:
                await error_response(told)(scope, receive, send)
            return
        if self._request.stream:
            await write(await self._joined(self._response.last_events()), more=False)
        else:
            size = self._response.backlog
            response = await by_size(size, lambda: json_response(self._response.whole(), size=size))
            await response(scope, receive, send)

    async def _generate(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        async def deliver(index: int, chunk: Chunk) -> None:
            if chunk.usage and not self._tells_cached_tokens:
                chunk = replace(chunk, usage=replace(chunk.usage, cached_tokens=None))
            self._response.add(index, await with_end_token(self._client, self._request.choices[index], chunk))
            if self._request.stream:
                await write(await self._joined(self._response.events(index)))

        await fetch_answers(self._client, self._request, deliver)

    async def _joined(self, events: Iterator[bytes]) -> bytes:
        return await by_size(self._response.backlog, lambda: b"".join(events))
