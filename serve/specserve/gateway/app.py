"""The routes, and the checks that come before any of them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, brief, drop_tracebacks
from ..runtime.api.json_size import JsonLimit
from ..runtime.api.large_work import by_size
from ..runtime.api.results import ModelInfo
from . import tokens
from .echo import with_leads
from .errors import ApiError, in_own_words
from .exchange import Exchange, error_response, json_response, reported
from .fields import Json
from .intake import Intake
from .limits import BODY_LIMIT, DEFAULT_LIMITS, TOKENS_BODY_LIMIT, Limits
from .limits import MAX_BODY_BYTES as MAX_BODY_BYTES
from .middleware import WrappedApp, request_id
from .requests import Completion, read_completion
from .responses_api.answer import ItemResponse
from .responses_api.request import read_request
from .routing import router_for

_Read = TypeVar("_Read")
_FORESEEN = (ApiError, SpecserveError, HTTPException, ClientDisconnect, RecursionError)


def make_app(
    client: AsyncClient,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    cors_origins: Sequence[str] = (),
    limits: Limits = DEFAULT_LIMITS,
) -> Starlette:
    """An ASGI app. It serves every model of the client's replicas, unless the client names one.

    It closes the client when it stops. Of the `limits`, it applies those on bodies, and `GatewayServer` the others.
    """
    intake = Intake(max_body_bytes, limits)
    api = _Api(client, api_key, intake)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client:
            yield

    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        Route("/v1/completions", api.complete, methods=["POST"]),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/responses", api.respond, methods=["POST"]),
        Route("/v1/responses/{rest:path}", api.stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
    ]
    app = WrappedApp(
        routes=routes,
        lifespan=lifespan,
        middleware=[Middleware(intake.around)],
        exception_handlers=dict.fromkeys((*_FORESEEN, Exception), _on_error),
    )
    app.cors_origins = cors_origins
    return app


class _Api:
    def __init__(self, client: AsyncClient, api_key: str | None, intake: Intake) -> None:
        self._router, self._api_key, self._intake = router_for(client), api_key, intake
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

    async def chat(self, request: Request) -> Response:
        chat, client, info = await self._admit(request, lambda body, info: read_completion(body, True, info))
        return Exchange(client, chat, info)

    async def complete(self, request: Request) -> Response:
        completion, client, info = await self._admit(
            request, lambda body, info: read_completion(body, False, info), TOKENS_BODY_LIMIT
        )
        with in_own_words({"task": "echo", "skip_special_tokens": "echo"}):
            completion = await with_leads(client, completion)
        return Exchange(client, completion, info)

    async def respond(self, request: Request) -> Response:
        (chat, writer), client, info = await self._admit(request, _read_responses_request)
        return Exchange(client, chat, info, writer)

    async def stored_response(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(
            404,
            f"There is nothing at {brief(request.url.path)}. Responses are not stored, so keep those that you need.",
        )

    async def tokenize(self, request: Request) -> Response:
        (prompt, options), client, info = await self._admit(request, tokens.read_tokenize)
        return await _tokens_response(await tokens.tokenize(client, prompt, options, info))

    async def detokenize(self, request: Request) -> Response:
        read, client, _ = await self._admit(request, lambda body, _: tokens.read_detokenize(body), TOKENS_BODY_LIMIT)
        return await _tokens_response(await tokens.detokenize(client, read))

    async def _admit(
        self, request: Request, read: Callable[[Any, ModelInfo], _Read], limit: JsonLimit = BODY_LIMIT
    ) -> tuple[_Read, AsyncClient, ModelInfo]:
        self._authorize(request)
        body, size = await self._intake.read(request, limit)
        name = body.get("model") if isinstance(body, dict) else None
        client, info = await self._router.route(name if isinstance(name, str) else None)
        return await by_size(size, lambda: read(body, info)), client, info

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._api_key.encode())
        ):
            raise ApiError(
                401, "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )


def _read_responses_request(body: object, info: ModelInfo) -> tuple[Completion, ItemResponse]:
    chat, repeated = read_request(body, info)
    return chat, ItemResponse(chat, chat.model or info.name, repeated)


async def _tokens_response(data: Json) -> Response:
    size = len(data.get("prompt", "")) + 8 * data.get("count", 0)
    return await by_size(size, lambda: json_response(data, size=size))


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, _FORESEEN):  # Any other is raised again, and logged with its traceback.
        drop_tracebacks(error)
    if isinstance(error, SpecserveError):
        error = reported(error, request_id=request_id(request.scope))
    elif isinstance(error, RecursionError):  # It could just be parsed, but not quoted or written again.
        error = ApiError(400, "The body is nested too deeply. Flatten it.")
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.url.path)}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The gateway failed on this request. See its log.")
    response = error_response(error)
    if error.status == 408:  # The rest of the body may never come.
        response.headers["connection"] = "close"
    return response
