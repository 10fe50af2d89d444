"""The routes, and the checks that come before any of them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, brief, drop_tracebacks
from ..runtime.api.limits import JsonLimit
from .errors import ApiError, api_error
from .exchange import ServedModel, error_response
from .http.bodies import BodyReader
from .http.middleware import WrappedApp, request_id
from .limits import BODY_LIMIT, DEFAULT_LIMITS, MAX_BODY_BYTES, TOKENS_BODY_LIMIT, Limits
from .openai import completions, responses, tokenize
from .routing import Choice, Router

_Handler = Callable[[Any, ServedModel], Awaitable[Response]]  # It takes a parsed body and that body's model.

_MODEL_ROUTES: dict[str, tuple[_Handler, JsonLimit]] = {
    "/v1/chat/completions": (completions.chat, BODY_LIMIT),
    "/v1/completions": (completions.complete, TOKENS_BODY_LIMIT),
    "/v1/responses": (responses.respond, BODY_LIMIT),
    "/tokenize": (tokenize.tokenize, BODY_LIMIT),
    "/detokenize": (tokenize.detokenize, TOKENS_BODY_LIMIT),
}
_EXPECTED_ERRORS = (ApiError, SpecserveError, HTTPException, ClientDisconnect, RecursionError)


def make_app(
    client: AsyncClient,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    cors_origins: Sequence[str] = (),
    limits: Limits = DEFAULT_LIMITS,
) -> Starlette:
    """An ASGI app. It serves every model of the client's replicas, unless the client names one.

    It closes the client when it stops. It applies the `limits` on bodies, and `GatewayServer` applies the others.
    """
    bodies = BodyReader(max_body_bytes, limits)
    api = _Api(client, api_key, bodies)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client:
            yield

    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        *(Route(path, api.model_route(*entry), methods=["POST"]) for path, entry in _MODEL_ROUTES.items()),
        Route("/v1/responses/{rest:path}", api.stored_response, methods=["GET", "POST", "DELETE"]),
    ]
    app = WrappedApp(
        routes=routes,
        lifespan=lifespan,
        middleware=[Middleware(bodies.middleware)],
        exception_handlers=dict.fromkeys((*_EXPECTED_ERRORS, Exception), _on_error),
    )
    app.cors_origins = cors_origins
    return app


class _Api:
    def __init__(self, client: AsyncClient, api_key: str | None, bodies: BodyReader) -> None:
        self._router, self._api_key, self._bodies = Router(client), api_key, bodies
        self._checked_at = 0.0
        self._check: asyncio.Task[bool] | None = None
        self._created = int(time.time())

    async def health(self, request: Request) -> Response:
        """This route needs no key, so its callers share one check a second and are not told why it failed."""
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
            _, choice = await self._router.route(name := request.path_params["name"])
            return JSONResponse(self._listed(name if choice.adapter else choice.info.name, choice))
        choices = await self._router.choices()
        return JSONResponse({"object": "list", "data": [self._listed(*each) for each in choices.items()]})

    def _listed(self, name: str, choice: Choice) -> dict[str, Any]:
        info = choice.info
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "specserve"}
        parent = {"parent": info.name} if choice.adapter else {}
        return model | {"root": info.target, "max_model_len": info.max_seq_len, **parent}  # These keys are vLLM's.

    def model_route(self, handle: _Handler, limit: JsonLimit) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            self._authorize(request)
            body, is_large = await self._bodies.read(request, limit)
            name = body.get("model") if isinstance(body, dict) else None
            client, choice = await self._router.route(name if isinstance(name, str) else None)
            return await handle(body, ServedModel(client, choice.info, is_large, choice.adapter))

        return endpoint

    async def stored_response(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(
            404,
            f"There is nothing at {brief(request.url.path)}. Responses are not stored, so keep those that you need.",
        )

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._api_key.encode())
        ):
            raise ApiError(
                401, "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, _EXPECTED_ERRORS):  # Any other is raised again, and logged with its traceback.
        drop_tracebacks(error)
    if isinstance(error, SpecserveError):
        error = api_error(error, request_id=request_id(request.scope))
    elif isinstance(error, RecursionError):  # The body was shallow enough to parse, but too deep to write again.
        error = ApiError(400, "The body is nested too deeply. Flatten it.")
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.url.path)}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The gateway failed on this request. See its log.")
    return error_response(error)
