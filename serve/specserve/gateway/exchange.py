"""One completion request, from its first chunk to its last, or to the caller's going away."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError
from ..runtime.api.results import Chunk
from .errors import ApiError, translated
from .requests import Completion
from .responses import ApiResponse, event

log = logging.getLogger("specserve.gateway")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_CHOICES_AT_ONCE = 8


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    # In ASCII, since it may quote a lone surrogate.
    return Response(json.dumps(error.body), error.status, headers, "application/json")


def reported(error: SpecserveError) -> ApiError:
    told = translated(error)
    if told.status >= 500:
        log.warning("%s", error)
    return told


class Exchange(Response):
    """The status line is sent with the first chunk, so that a refused stream still gets an error status."""

    def __init__(self, client: AsyncClient, request: Completion, model: str) -> None:
        super().__init__()
        self._client, self._request, self._response = client, request, ApiResponse(request, model)
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await _until_one(asyncio.FIRST_COMPLETED, self._respond(scope, receive, send), disconnection())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        try:
            await self._generate(write)
        except SpecserveError as error:
            if self._streaming:
                await write(event(reported(error).body), more=False)
            else:
                await error_response(reported(error))(scope, receive, send)
            return
        if self._request.stream:
            await write(b"".join(self._response.last_events()), more=False)
        else:
            await JSONResponse(self._response.whole())(scope, receive, send)

    async def _generate(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        waiting = enumerate(self._request.choices)

        async def work() -> None:
            for index, choice in waiting:
                if not self._request.stream:
                    self._response.add(
                        index, Chunk(**vars(await self._client.generate(choice.prompt, **choice.options)))
                    )
                    continue
                chunks: AsyncGenerator[Chunk, None] = self._client.stream(choice.prompt, **choice.options)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        self._response.add(index, chunk)
                        await write(b"".join(self._response.events(index)))

        await _until_one(asyncio.FIRST_EXCEPTION, *(work() for _ in self._request.choices[:_CHOICES_AT_ONCE]))


async def _until_one(condition: str, *jobs: Awaitable[None]) -> None:
    """Run the jobs together, and cancel those that are left once the condition holds."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=condition)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
