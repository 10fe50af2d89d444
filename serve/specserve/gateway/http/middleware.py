"""The headers that every response gets."""

import re
import secrets
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = "x-request-id"
_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # A caller's id goes into the log and a header.


class WrappedApp(Starlette):
    """Starlette answers an unforeseen error outside of all its middleware, so ours goes around the whole of it."""

    cors_origins: Sequence[str] = ()

    def build_middleware_stack(self) -> ASGIApp:
        app = super().build_middleware_stack()
        if self.cors_origins:
            app = CORSMiddleware(
                app,
                allow_origins=self.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],  # OpenAI's packages send many of their own.
                expose_headers=[_HEADER, "retry-after"],
            )
        return _with_request_id(app)


def request_id(scope: Scope) -> str:
    return str(scope.get(_HEADER, ""))


def _with_request_id(app: ASGIApp) -> ASGIApp:
    async def labelled(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (_HEADER.encode(), scope[_HEADER].encode())]}
            await send(message)

        if scope["type"] == "http":
            given = Headers(scope=scope).get(_HEADER, "")
            scope[_HEADER] = given if _SAFE_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"
        await app(scope, receive, send_labelled)

    return labelled
