"""Admission control: an instance takes a bounded number of requests, and none once the server is draining.

`specserve serve` and the instances share a folder. Each instance holds a shared lock there while it
has requests, so the launcher can create the drain file and then wait for that lock.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..api.errors import Overloaded, Unavailable

CONTROL_VARIABLE = "SPECSERVE_CONTROL"
DRAIN_FILE, BUSY_FILE = "drain", "busy"
MAX_PROBES = 4  # This many health probes may run at once, outside the queue.


class Gate:
    def __init__(self, slots: int, queue: int, report: Callable[[int, int], None]) -> None:
        """`report` is told how many requests are running and how many are waiting."""
        self._slots, self._queue, self._report = slots, queue, report
        self._requests = self._probes = 0
        self._waiting: int | None = None
        self.control = control = Path(folder) if (folder := os.environ.get(CONTROL_VARIABLE)) else None
        self._drain_file = Path(control, DRAIN_FILE) if control else None
        self._busy = os.open(Path(control, BUSY_FILE), os.O_RDONLY | os.O_CREAT) if control else None

    @contextmanager
    def request(self) -> Iterator[None]:
        if self._requests >= self._slots + self._queue:
            raise Overloaded(
                "The server's queue is full. Try again shortly, or add replicas, or raise limits.max_queue."
            )
        self._count(+1)
        try:
            self._refuse_if_draining()  # This follows the lock, so that the launcher cannot miss a request.
            yield
        finally:
            self._count(-1)

    @contextmanager
    def places(self, choices: int) -> Iterator[list[ExitStack]]:
        """Give an admitted request one place for each of its choices that may run at once. Closing a place frees it.

        The first place is the one that the request already holds, and more are taken only if they are free. A request
        never takes every slot of the batch, so that other callers need not wait for all of its choices.
        """
        wanted = min(choices, max(1, self._slots - 1))
        free = self._slots + self._queue - self._requests
        with ExitStack() as stack:
            places = [stack.enter_context(ExitStack()) for _ in range(min(wanted, 1 + free))]
            for place in places[1:]:
                self._count(+1)
                place.callback(self._count, -1)
            yield places

    @contextmanager
    def probe(self) -> Iterator[None]:
        """A health check skips the queue, because a busy server should not be restarted."""
        self._refuse_if_draining()
        if self._probes >= MAX_PROBES:
            raise Overloaded(f"{MAX_PROBES} health checks are already waiting.")
        self._probes += 1
        try:
            yield
        finally:
            self._probes -= 1

    def set_waiting(self, count: int) -> None:
        """Where instances share their slots, only the backend knows how many requests wait."""
        self._waiting = count
        self._report_load()

    def _refuse_if_draining(self) -> None:
        if self._drain_file and self._drain_file.exists():
            raise Unavailable("The server is shutting down. Send the request to another.")

    def _count(self, change: int) -> None:
        before, self._requests = self._requests, self._requests + change
        if self._busy is not None and not (before and self._requests):
            fcntl.flock(self._busy, fcntl.LOCK_SH if self._requests else fcntl.LOCK_UN)
        self._report_load()

    def _report_load(self) -> None:
        waiting = max(0, self._requests - self._slots) if self._waiting is None else self._waiting
        self._report(self._requests - waiting, waiting)
