"""Accepts connections up to a limit, and gives each the time limits that uvicorn lacks.

asyncio's own server has no limit, hides a connection until its TLS handshake ends, and logs a traceback for every
attempt that finds no free descriptor. uvicorn times only the silence after an answer, and any byte stops that timer.
"""

import asyncio
import errno
import itertools
import logging
import math
import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..limits import Limits

log = logging.getLogger("specserve.gateway")

HttpFactory = Callable[[dict[str, Any]], asyncio.Protocol]  # Its argument goes into each request's `state`.

_STATE_KEY = "specserve.connection"
_READ_BYTES = 2**14  # A body in chunks of one byte is slow to parse, and other callers wait for each read.
_WRITE_BYTES = 2**16
_SPARE_DESCRIPTORS = 128  # for the connections to model servers, and for files
_ACCEPTS_AT_ONCE = 32
_GRACE_SECONDS = 0.5  # A younger connection may have sent a request that we have not read yet.
_RETRY_SECONDS = 0.02
_CLOSING_SECONDS = 1
_WARNING_SECONDS = 60
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connection(asyncio.BufferedProtocol):
    """One caller's connection. It stands between the transport and uvicorn, and `watched` tells it of each request."""

    def __init__(self, accepted: socket.socket, http: HttpFactory, limits: Limits) -> None:
        self.waiting_since: float | None = time.monotonic()  # It is None unless we are waiting for the caller.
        self._socket, self._http, self._limits = accepted, http({_STATE_KEY: self}), limits
        self._loop = asyncio.get_running_loop()
        self._lost = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._requests = 0  # A pipelined request may start before the previous one has returned.
        self._is_idle = self._is_draining = False
        self._request_timer = self._loop.call_later(limits.header_seconds, self.abort)
        self._send_timer: asyncio.TimerHandle | None = None

    async def serve(self, tls: ssl.SSLContext | None) -> None:
        """Return when the connection has closed."""
        # Without this, the kernel takes megabytes, and a slow reader seems stalled until it has read a third.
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
                self._become_idle()

    def _become_idle(self) -> None:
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


class Acceptor:
    """At the limit, a new connection replaces the one that has kept the gateway waiting longest.

    If every connection is being answered, the new one waits for one of them to end.
    """

    def __init__(self, tls: ssl.SSLContext | None, http: HttpFactory, limits: Limits) -> None:
        self._tls, self._http, self._limits = tls, http, limits
        self._most = min(limits.connections, _descriptors_for_connections())
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._warned_at = -math.inf

    async def accept(self, listener: socket.socket) -> None:
        """This runs until it is cancelled. Then it closes the listener, and drains the connections."""
        listener.setblocking(False)
        try:
            for count in itertools.count():
                if count % _ACCEPTS_AT_ONCE == 0:
                    await asyncio.sleep(0)  # `sock_accept` does not yield while callers are waiting.
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    if error.errno in _EXHAUSTED:
                        await self._make_room(f"it cannot open another ({error.strerror}). Raise `ulimit -n`")
                else:
                    await self._admit(accepted)
        finally:
            listener.close()
            for connection in self._open:
                connection.drain()

    async def abort(self) -> None:
        await self._close(list(self._open))

    async def _admit(self, accepted: socket.socket) -> None:
        try:
            while len(self._open) >= self._most:
                setting = "`gateway --max-connections`" if self._most == self._limits.connections else "`ulimit -n`"
                await self._make_room(f"it has {self._most} of them. Raise {setting}")
        except asyncio.CancelledError:
            accepted.close()
            raise
        connection = Connection(accepted, self._http, self._limits)
        self._open[connection] = task = asyncio.create_task(connection.serve(self._tls))
        task.add_done_callback(lambda _: self._open.pop(connection))

    async def _make_room(self, reason: str) -> None:
        now = time.monotonic()
        if now - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now
            log.warning("The gateway is closing idle connections or delaying new ones, since %s.", reason)
        stale = [each for each in self._open if now - (each.waiting_since or now) > _GRACE_SECONDS]
        if not stale:
            await asyncio.sleep(_RETRY_SECONDS)
            return
        stale.sort(key=lambda each: each.waiting_since or now)
        await self._close(stale[: 1 + self._most // 64])  # Closing several saves a sort for each new caller.

    async def _close(self, connections: list[Connection]) -> None:
        for connection in connections:
            connection.abort()
        if connections:
            await asyncio.wait([self._open[connection] for connection in connections], timeout=_CLOSING_SECONDS)


def _descriptors_for_connections() -> int:
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max(allowed - _SPARE_DESCRIPTORS, allowed // 2) if allowed > 0 else 2**31


def watched(app: ASGIApp) -> ASGIApp:
    """Run each request through its `Connection`."""

    async def watching(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        with suppress(asyncio.CancelledError):  # The gateway is stopping, and uvicorn would log a traceback.
            await scope["state"][_STATE_KEY].run(app, scope, receive, send)

    return watching


def _in_pieces(send: Send) -> Send:
    """Send a long body in pieces, so that a slow reader's progress shows and its request lasts until it has read."""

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
