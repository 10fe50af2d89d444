"""The gateway of `serve --openai-port`, which is a client of the Triton beside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..client import AsyncClient
from ..launch.endpoints import listen
from ..launch.server import Server
from .app import make_app
from .server import GatewayServer

_A_DAY = 86400  # No timeout is needed here, because callers hang up and the server times out its engines.


@contextmanager
def beside(server: Server, api_key: str | None, cors_origins: Sequence[str] = ()) -> Iterator[Callable[[], None]]:
    """Run the gateway, and yield a check that it is alive. Without an `api_key`, the key is the server's secret."""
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
