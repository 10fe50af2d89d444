"""One request's calls to its model, and the HTTP response that carries the answer back, for any API."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client import AsyncClient, encode_choices, task_request
from ..runtime.api.errors import SpecserveError, drop_tracebacks
from ..runtime.api.outputs import MANY_LOGPROBS, count_logprobs
from ..runtime.api.results import Chunk, ModelInfo, Speculation
from ..runtime.api.tasks import offload, run_together
from .errors import ApiError, api_error
from .http.middleware import request_id
from .settings import Json, supports

Chunks = AsyncGenerator[tuple[int, Chunk], None]  # Each chunk comes with the number of its choice.
_Result = TypeVar("_Result")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=lambda deferred: deferred())


def to_json(data: Any) -> bytes:
    """Write data as JSON in ASCII, because it may quote a lone surrogate, and some clients split lines at U+2028.

    A function in the data stands for its result. The encoder holds the GIL except while it calls one, so a long list
    of functions can be written on a thread without stalling the event loop.
    """
    return _ENCODER.encode(data).encode()


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def json_response(data: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    # After a 408, the rest of the body may never come, so the connection cannot be used again.
    headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
    return json_response(error.body, error.status, headers.get(error.status))


@dataclass(frozen=True)
class ServedModel:
    """The model that one request has been routed to. If the request is large, work on it leaves the event loop."""

    client: AsyncClient
    info: ModelInfo
    is_request_large: bool
    adapter: str | None = None

    async def prepare(self, work: Callable[[], _Result]) -> _Result:
        """Do work that takes time in proportion to the request."""
        return await offload(work, self.is_request_large)

    async def run_task(self, task: str, prompt: Any, options: Any) -> Chunk:
        """Tokenize or detokenize."""
        return await self.client.send(await self.prepare(lambda: task_request(task, prompt, options)))

    async def generate(self, prompts: Sequence[Any], n: int, options: Any, stream: bool) -> Chunks:
        """Make `n` choices for each prompt, in one call. A prompt is text, messages or a tuple of token ids."""
        options = {**options, "adapter": self.adapter}
        request = await self.prepare(lambda: encode_choices(prompts, n, options, stream))
        # Where all callers share one cache, the count would tell each how much of another's prompt it had guessed.
        hides_cached_tokens = not supports(self.info, "cache_salt")
        async with aclosing(self.client.send_choices(request, n, stream)) as chunks:
            async for index, chunk in chunks:
                if chunk.usage and hides_cached_tokens:
                    chunk = replace(chunk, usage=replace(chunk.usage, cached_tokens=None))
                yield index, chunk


class TokenCounts:
    """The usage of all the choices of one request. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self.completion = self.reasoning = self.accepted_prediction = self.rejected_prediction = 0
        self.speculation = Speculation()
        self._prompts: dict[int, int] = {}
        self._cached: dict[int, int] = {}

    @property
    def prompt(self) -> int:
        return sum(self._prompts.values())

    @property
    def cached(self) -> int | None:
        return sum(self._cached.values()) if self._cached else None

    def add(self, prompt: int, chunk: Chunk) -> None:
        self.completion += len(chunk.token_ids)
        if count := chunk.usage.prompt_tokens if chunk.usage else chunk.prompt_tokens:
            self._prompts[prompt] = count
        if chunk.usage:
            self.reasoning += chunk.usage.reasoning_tokens
            self.accepted_prediction += chunk.usage.accepted_prediction_tokens
            self.rejected_prediction += chunk.usage.rejected_prediction_tokens
            self.speculation += chunk.speculation or Speculation()
            # A prompt's later choices reuse what its first one computed, so the smallest count is the true one.
            if (cached := chunk.usage.cached_tokens) is not None:
                self._cached[prompt] = min(cached, self._cached.get(prompt, cached))


class Writer(Protocol):
    """Writes the chunks of a request's choices in the format of one route."""

    def add(self, index: int, chunk: Chunk) -> None: ...

    def whole(self) -> Json: ...

    def events(self) -> Iterator[bytes]:
        """The events for what has been added since the last call."""

    def last_events(self) -> Iterator[bytes]: ...

    def failure_events(self, error: ApiError) -> Iterator[bytes]: ...


class Exchange(Response):
    """Sends an answer, whole or as events, and cancels it if the caller goes away.

    A stream's status line is sent with its first chunk, so that a refused stream still gets an error status.
    """

    def __init__(self, chunks: Chunks, writer: Writer, stream: bool, fields: dict[str, str]) -> None:
        """`fields` has the request's field behind each option, for errors."""
        super().__init__()
        self._chunks, self._writer, self._stream, self._fields = chunks, writer, stream, fields
        self._has_begun = False
        self._logprobs = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await run_together(self._respond(scope, receive, send), disconnection(), until=asyncio.FIRST_COMPLETED)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._writer

        async def write(events: Iterator[bytes], is_large: bool, more: bool) -> None:
            data = await offload(lambda: b"".join(events), is_large)
            if not self._has_begun:
                self._has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        try:
            await self._receive_chunks(write)
        except SpecserveError as error:
            told = api_error(error, self._fields, request_id(scope))
            drop_tracebacks(error)
            if self._has_begun:
                await write(writer.failure_events(told), self._is_large, False)
            else:
                await error_response(told)(scope, receive, send)
            return
        if self._stream:
            await write(writer.last_events(), self._is_large, False)
        else:
            response = await offload(lambda: json_response(writer.whole()), self._is_large)
            await response(scope, receive, send)

    @property
    def _is_large(self) -> bool:
        return self._logprobs > MANY_LOGPROBS

    async def _receive_chunks(self, write: Callable[[Iterator[bytes], bool, bool], Awaitable[None]]) -> None:
        async with aclosing(self._chunks) as chunks:
            async for index, chunk in chunks:
                self._writer.add(index, chunk)
                self._logprobs += (logprobs := count_logprobs(chunk))
                if self._stream:
                    # On /v1/responses, the events that end a message repeat all of its log probabilities.
                    may_repeat = bool(chunk.finish_reason or chunk.tool_calls)
                    await write(self._writer.events(), self._is_large if may_repeat else logprobs > MANY_LOGPROBS, True)
