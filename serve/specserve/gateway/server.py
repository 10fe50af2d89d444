"""Runs the gateway on uvicorn, in a thread, so that signals stay with the command."""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..client import AsyncClient
from ..launch.endpoints import LaunchError, listen
from ..launch.security import Security
from ..launch.server import Server
from .app import make_app
from .http.connections import Acceptor, watched
from .limits import DEFAULT_LIMITS, MAX_HEADER_BYTES, Limits

_A_DAY = 86400  # No timeout is needed here, because callers hang up and the server times out its engines.
_LAST_BYTES_SECONDS = 0.4  # Callers get this long to be told that their model server has gone.
_CLEANUP_SECONDS = 1
_POLL_SECONDS = 0.02


class GatewayServer:
    def __init__(
        self, app: Starlette, listener: socket.socket, security: Security, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        config = uvicorn.Config(
            watched(app),
            interface="asgi3",
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=limits.idle_seconds,  # type: ignore[arg-type]
            ssl_certfile=security.cert,
            ssl_keyfile=security.key,
            ssl_ca_certs=security.client_ca and str(security.client_ca),
            ssl_cert_reqs=ssl.CERT_REQUIRED if security.client_ca else ssl.CERT_NONE,
        )
        self._server = _Server(config, listener, limits)
        self._thread = threading.Thread(target=self._server.run, args=([],), daemon=True)

    def start(self) -> None:
        self._thread.start()
        while not self._server.started:
            self.check_alive()
            time.sleep(0.01)

    def check_alive(self) -> None:
        if not self._thread.is_alive():
            raise LaunchError("The OpenAI gateway stopped. The lines above say why.")

    def stop(self, give_up: Callable[[], bool] = lambda: True) -> None:
        """Stop listening, and let running requests finish until `give_up` says so. Then cut them off."""
        self._server.should_exit = True
        while self._thread.is_alive() and not give_up():
            self._thread.join(_POLL_SECONDS)
        self._thread.join(_LAST_BYTES_SECONDS)
        self._server.has_given_up = True
        self._thread.join(_CLEANUP_SECONDS)


class _Server(uvicorn.Server):
    """uvicorn is given no socket to listen on, since our acceptor brings it the connections."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, limits: Limits) -> None:
        super().__init__(config)
        self._listener, self._limits = listener, limits
        self.has_given_up = False

    async def main_loop(self) -> None:
        self._acceptor = Acceptor(self.config.ssl, self._http, self._limits)
        accepting = asyncio.create_task(self._acceptor.accept(self._listener))
        accepting.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await super().main_loop()
        accepting.cancel()
        with suppress(asyncio.CancelledError):
            await accepting

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (draining.done() or self.has_given_up):
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        await self._acceptor.abort()  # This goes first, or uvicorn would log each request as unanswered.
        for request in self.server_state.tasks:
            request.cancel()
        await draining

    def _http(self, state: dict[str, Any]) -> asyncio.Protocol:
        """Use h11 even where httptools is installed, because httptools accepts headers of any size."""
        return H11Protocol(config=self.config, server_state=self.server_state, app_state=self.lifespan.state | state)


@contextmanager
def embedded_gateway(
    server: Server, api_key: str | None, cors_origins: Sequence[str] = ()
) -> Iterator[Callable[[], None]]:
    """Run the gateway of `serve --openai-port`, and yield a check that it is alive.

    Without an `api_key`, the key is the server's secret.
    """
    security, endpoints = server.security, server.endpoints
    url, name, tls = endpoints.url("grpc"), server.manifest.name, server.own_tls or False
    client = AsyncClient(url, name, timeout=_A_DAY, retries=0, secret=security.secret, tls=tls)
    with listen(endpoints.host, endpoints.openai_port or 0, "openai") as listener:
        app = make_app(client, api_key or security.secret, cors_origins=cors_origins)
        gateway = GatewayServer(app, listener, security)
        gateway.start()
        try:
            yield gateway.check_alive
        finally:
            gateway.stop(server.is_out_of_time)
