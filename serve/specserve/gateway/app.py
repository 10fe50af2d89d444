"""The routes, and the checks that come before any of them."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, brief
from ..runtime.api.results import ModelInfo
from . import tokens
from .echo import with_leads
from .errors import ApiError, in_own_words
from .exchange import Exchange, error_response, json_response, reported
from .middleware import WrappedApp, request_id
from .requests import read_completion
from .responses_api.answer import ItemResponse
from .responses_api.request import read_request
from .routing import router_for

MAX_BODY_BYTES = 16 * 2**20


def make_app(
    client: AsyncClient,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    cors_origins: Sequence[str] = (),
) -> Starlette:
    """An ASGI app. It serves every model of the client's replicas, unless the client names one.

    It closes the client when it stops.
    """
    api = _Api(client, api_key, max_body_bytes)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client:
            yield

    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        Route("/v1/completions", api.complete, methods=["POST"]),
        Route("/v1/chat/completions", api.complete, methods=["POST"]),
        Route("/v1/responses", api.respond, methods=["POST"]),
        Route("/v1/responses/{rest:path}", api.stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
    ]
    handled = (ApiError, SpecserveError, HTTPException, ClientDisconnect, RecursionError, Exception)
    app = WrappedApp(routes=routes, lifespan=lifespan, exception_handlers=dict.fromkeys(handled, _on_error))
    app.cors_origins = cors_origins
    return app


class _Api:
    def __init__(self, client: AsyncClient, api_key: str | None, max_body_bytes: int) -> None:
        self._router, self._api_key, self._max_body_bytes = router_for(client), api_key, max_body_bytes
        self._checked_at = 0.0
        self._check: asyncio.Task[bool] | None = None
        self._created = int(time.time())

    async def health(self, request: Request) -> Response:
        """This route needs no key. So callers share one check a second, and are not told why it failed."""
        if self._check is None or (self._check.done() and time.monotonic() - self._checked_at > 1):
            self._check, self._checked_at = asyncio.create_task(self._is_healthy()), time.monotonic()
        if not await asyncio.shield(self._check):
            raise ApiError(503, "No model server is making tokens.")
        return JSONResponse({"status": "ok"})

    async def _is_healthy(self) -> bool:
        try:
            await self._router.check_health()
        except SpecserveError:
            return False
        return True

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        if request.path_params:
            _, info = await self._router.route(request.path_params["name"])
            return JSONResponse(self._listed(info))
        return JSONResponse({"object": "list", "data": [self._listed(info) for info in await self._router.models()]})

    def _listed(self, info: ModelInfo) -> dict[str, Any]:
        model = {"id": info.name, "object": "model", "created": self._created, "owned_by": "specserve"}
        return model | {"root": info.target, "max_model_len": info.max_seq_len}  # as vLLM has them

    async def complete(self, request: Request) -> Response:
        body, client, info = await self._admit(request)
        completion = read_completion(body, request.url.path.endswith("/chat/completions"), info)
        with in_own_words({"task": "echo", "skip_special_tokens": "echo"}):
            completion = await with_leads(client, completion)
        return Exchange(client, completion, completion.model or info.name)

    async def respond(self, request: Request) -> Response:
        body, client, info = await self._admit(request)
        chat, repeated = read_request(body, info)
        model = chat.model or info.name
        return Exchange(client, chat, model, ItemResponse(chat, model, repeated))

    async def stored_response(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(
            404,
            f"There is nothing at {brief(request.url.path)}. Responses are not stored, so keep those that you need.",
        )

    async def tokenize(self, request: Request) -> Response:
        body, client, info = await self._admit(request)
        return json_response(await tokens.tokenize(client, body, info))

    async def detokenize(self, request: Request) -> Response:
        body, client, _ = await self._admit(request)
        return json_response(await tokens.detokenize(client, body))

    async def _admit(self, request: Request) -> tuple[Any, AsyncClient, ModelInfo]:
        self._authorize(request)
        body = await self._body(request)
        name = body.get("model") if isinstance(body, dict) else None
        client, info = await self._router.route(name if isinstance(name, str) else None)
        return body, client, info

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._api_key.encode())
        ):
            raise ApiError(
                401, "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )

    async def _body(self, request: Request) -> Any:
        body = bytearray()
        async for part in request.stream():
            body += part
            if max(len(body), int(request.headers.get("content-length", 0))) > self._max_body_bytes:
                raise ApiError(
                    413, f"The body is over {self._max_body_bytes} bytes. Send less.", code="request_too_large"
                )
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from error


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, SpecserveError):
        error = reported(error, request_id=request_id(request.scope))
    elif isinstance(error, RecursionError):  # It could just be parsed, but not quoted or written again.
        error = ApiError(400, "The body is nested too deeply. Flatten it.")
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.url.path)}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The gateway failed on this request. See its log.")
    return error_response(error)
