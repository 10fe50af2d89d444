"""Takes a stop request to the call that it names, in whichever instance of the public model that call runs.

Triton gives a stop to any instance, so that instance passes it on to all the others. Each listens on a Unix socket in
Linux's abstract namespace, which needs no folder, and so works in a Triton that `specserve serve` did not start.
"""

import asyncio
import errno
import itertools
import os
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..api.errors import InvalidRequest, brief
from ..api.wire import STOPPABLE_ID, STOPPABLE_PREFIX

_REMEMBERED = 4096  # stops that found no request; an instance keeps this many
_SEND_SECONDS = 1.0
_WIDEST_GAP = 16  # in the instances' numbers, which a model leaves when it is unloaded


class Stops:
    def __init__(self) -> None:
        # Triton is our parent. Containers that share a network may have the same process ids, but not their namespace.
        self._prefix = f"\0specserve-{os.stat('/proc/self/ns/pid').st_ino}-{os.getppid()}-"
        self._running: dict[str, Callable[[], None]] = {}
        self._early: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_SEND_SECONDS)
        self._number = next(number for number in itertools.count() if self._bind(number))
        threading.Thread(target=self._listen, name="stops", daemon=True).start()

    @contextmanager
    def watching(self, request_id: str, on_stop: Callable[[], object]) -> Iterator[None]:
        """`on_stop` is called on the event loop, at once if the stop has overtaken its request."""
        loop = asyncio.get_running_loop()

        def tell() -> None:
            loop.call_soon_threadsafe(on_stop)

        with self._lock:
            self._running[request_id] = tell
            if request_id in self._early:
                on_stop()
        try:
            yield
        finally:
            with self._lock:
                if self._running.get(request_id) is tell:  # Callers who never stop a request may all use one id.
                    del self._running[request_id]

    def stop(self, request_id: str) -> None:
        """Only a random id can be stopped, so that no caller can name another's request."""
        if not STOPPABLE_ID.fullmatch(request_id):
            raise InvalidRequest(
                f"The id of this stop is {brief(request_id)}, but only a request whose id is {STOPPABLE_PREFIX} and 32 "
                "random hexadecimal digits can be stopped. Give the request and its stop such an id.",
                param="id",
            )
        if self._note(request_id):
            return
        vacant, numbers = 0, itertools.count()
        while vacant <= _WIDEST_GAP:
            try:
                if (number := next(numbers)) != self._number:
                    self._socket.sendto(request_id.encode(), f"{self._prefix}{number}")
            except OSError:  # No instance has this number, or it is frozen.
                vacant += 1

    def close(self) -> None:
        self._socket.close()

    def _bind(self, number: int) -> bool:
        try:
            self._socket.bind(f"{self._prefix}{number}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def _listen(self) -> None:
        """A socket queues as few as ten messages, so they are read here even while the event loop is busy."""
        while self._socket.fileno() >= 0:
            with suppress(OSError):
                # Any local user can write to the socket, but none can guess an id.
                if STOPPABLE_ID.fullmatch(request_id := self._socket.recv(256).decode(errors="replace")):
                    self._note(request_id)

    def _note(self, request_id: str) -> bool:
        """Return whether the request is running here."""
        with self._lock:
            if tell := self._running.get(request_id):
                tell()
                return True
            self._early[request_id] = None
            if len(self._early) > _REMEMBERED:
                self._early.popitem(last=False)
            return False
