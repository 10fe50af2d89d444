"""Runs the gateway on uvicorn, in a thread, so that signals stay with the command."""

import socket
import ssl
import threading
import time
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from ..launch.endpoints import LaunchError
from ..launch.security import Security

_LAST_BYTES_SECONDS = 2


class GatewayServer:
    def __init__(self, app: Starlette, listener: socket.socket, security: Security) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # This is longer than clients keep an idle connection, so they close it first.
            ssl_certfile=security.cert,
            ssl_keyfile=security.key,
            ssl_ca_certs=security.client_ca and str(security.client_ca),
            ssl_cert_reqs=ssl.CERT_REQUIRED if security.client_ca else ssl.CERT_NONE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def start(self) -> None:
        self._thread.start()
        while not self._server.started:
            self.check_alive()
            time.sleep(0.01)

    def check_alive(self) -> None:
        if not self._thread.is_alive():
            raise LaunchError("The OpenAI gateway stopped. The lines above say why.")

    def stop(self, give_up: Callable[[], bool] = lambda: True) -> None:
        """Stop listening, and let running requests finish until `give_up` says so."""
        self._server.should_exit = True
        while self._thread.is_alive() and not give_up():
            self._thread.join(0.05)
        self._thread.join(_LAST_BYTES_SECONDS)
