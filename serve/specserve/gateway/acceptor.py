"""Accepts connections, up to a limit.

asyncio's own server has no limit, hides a connection until its TLS handshake ends, and logs a traceback for every
attempt that finds no free descriptor.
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

from .connection import Connection, HttpFactory
from .limits import Limits

log = logging.getLogger("specserve.gateway")

_SPARE_DESCRIPTORS = 128  # for the connections to model servers, and for files
_ACCEPTS_AT_ONCE = 32
_GRACE_SECONDS = 0.5  # A connection that has waited for less may only not have been read yet.
_RETRY_SECONDS = 0.02
_CLOSING_SECONDS = 1
_WARNING_SECONDS = 60
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Acceptor:
    """At the limit, a new connection takes the place of the one that has kept the gateway waiting longest.

    If all of them are being answered, it waits for one to end.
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
        await self._close(stale[: 1 + self._most // 64])  # Several go, so that a flood does not sort for each caller.

    async def _close(self, connections: list[Connection]) -> None:
        for connection in connections:
            connection.abort()
        if connections:
            await asyncio.wait([self._open[connection] for connection in connections], timeout=_CLOSING_SECONDS)


def _descriptors_for_connections() -> int:
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max(allowed - _SPARE_DESCRIPTORS, allowed // 2) if allowed > 0 else 2**31
