"""One caller's connection, with the time limits that uvicorn lacks.

uvicorn times only the silence after an answer, and any byte stops that clock for good.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .limits import Limits

HttpFactory = Callable[[dict[str, Any]], asyncio.Protocol]  # takes what it is to put in each request's `state`

_STATE_KEY = "specserve.connection"
_READ_BYTES = 2**14  # A body in chunks of one byte is slow to parse, and other callers wait for each read.
_WRITE_BYTES = 2**16


class Connection(asyncio.BufferedProtocol):
    """It stands between the transport and uvicorn's protocol, and `watched` tells it of each request."""

    def __init__(self, accepted: socket.socket, http: HttpFactory, limits: Limits) -> None:
        self.waiting_since: float | None = time.monotonic()  # for a request, or for the rest of one
        self._socket, self._http, self._limits = accepted, http({_STATE_KEY: self}), limits
        self._loop = asyncio.get_running_loop()
        self._lost = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._requests = 0  # A pipelined one may start before the last has returned.
        self._is_idle = self._is_draining = False
        self._request_timer = self._loop.call_later(limits.header_seconds, self.abort)
        self._send_timer: asyncio.TimerHandle | None = None

    async def serve(self, tls: ssl.SSLContext | None) -> None:
        """Return when the connection has closed."""
        # Without this, the kernel takes megabytes, and a slow reader seems to have stopped until a third has gone.
        with suppress(AttributeError, OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _WRITE_BYTES)
        try:
            with suppress(OSError):  # The TLS handshake failed.
                await self._loop.connect_accepted_socket(lambda: self, self._socket, ssl=tls)
                await self._lost
        finally:
            self._request_timer.cancel()
            del self._http  # It refers to this object, and a cycle would keep the buffers of both.

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()
        else:
            self._shut_down(socket.SHUT_RDWR)

    def drain(self) -> None:
        """Close once no request is running and all has been sent, without waiting for the caller's TLS goodbye."""
        self._is_draining = True
        if not self._requests:
            self._shut_down(socket.SHUT_RD)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BYTES)
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        if self._transport and not self._lost.done():
            self._lost.set_result(None)
            self._http.connection_lost(error)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_idle:
            self._is_idle = False
            self._expect_request(self._limits.header_seconds)
        self._http.data_received(bytes(self._buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._send_timer = self._loop.call_later(self._limits.send_seconds, self.abort)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        self._http.resume_writing()

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        start, has_body = time.monotonic(), False

        async def receive_watched() -> Message:
            nonlocal has_body
            if has_body:
                return await receive()
            self.waiting_since = start
            message = await receive()
            self.waiting_since, has_body = None, not message.get("more_body")
            return message

        self._request_timer.cancel()
        self.waiting_since, self._is_idle = None, False
        self._requests += 1
        try:
            await app(scope, receive_watched, _in_pieces(send))
        finally:
            self._requests -= 1
            if not self._requests and not self._lost.done():
                self._rest()

    def _rest(self) -> None:
        self.waiting_since, self._is_idle = time.monotonic(), True
        # uvicorn closes an idle connection first, but that waits until the answer's last bytes have been read.
        self._expect_request(self._limits.idle_seconds + self._limits.send_seconds)
        if self._is_draining:
            self.drain()

    def _expect_request(self, seconds: float) -> None:
        self._request_timer.cancel()
        self._request_timer = self._loop.call_later(seconds, self.abort)

    def _shut_down(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)


def watched(app: ASGIApp) -> ASGIApp:
    async def watching(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        with suppress(asyncio.CancelledError):  # The gateway is stopping, and uvicorn would log a traceback.
            await scope["state"][_STATE_KEY].run(app, scope, receive, send)

    return watching


def _in_pieces(send: Send) -> Send:
    """Then a slow reader's progress shows, and a request lasts for as long as its answer takes up memory."""

    async def send_pieces(message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= _WRITE_BYTES:
            await send(message)
            return
        for start in range(0, len(body), _WRITE_BYTES):
            more = start + _WRITE_BYTES < len(body) or message.get("more_body", False)
            await send({**message, "body": body[start : start + _WRITE_BYTES], "more_body": more})
            await asyncio.sleep(0)

    return send_pieces
