"""The slots of the batch, which all instances of the public model share.

Triton spreads requests over instances without regard to their load. With a fixed share each, requests would wait in
one instance while another's slots stood empty. So a slot is a lock on one byte of a file, and any instance may take it.
"""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.01


class SharedSlots:
    def __init__(
        self, total: int, most: int, folder: Path | None = None, on_waiting: Callable[[int], None] = lambda _: None
    ) -> None:
        """This instance takes up to `most` of the `total` slots, which it shares with all that have the same folder.

        `on_waiting` is told how many of this instance's requests are waiting for one.
        """
        self._file = (folder / "slots").open("ab") if folder else None
        self._total, self._most, self._on_waiting = total, most, on_waiting
        self._held: set[int] = set()
        self._line = asyncio.Lock()
        self._waiting = 0
        on_waiting(0)

    @asynccontextmanager
    async def slot(self, is_probe: bool = False) -> AsyncIterator[None]:
        taken = None if self._waiting else self._take()
        if taken is None:
            taken = await self._wait(counted=not is_probe)
        try:
            yield
        finally:
            self._held.remove(taken)
            self._lock(fcntl.LOCK_UN, taken)

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def _wait(self, counted: bool) -> int:
        self._count(+counted)
        try:
            async with self._line:
                # If freeing a slot woke this instance's next request, other instances would never get it. So it polls.
                while (taken := self._take()) is None:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                return taken
        finally:
            self._count(-counted)

    def _take(self) -> int | None:
        for index in range(self._total) if len(self._held) < self._most else ():
            if index not in self._held:  # A process is never refused a lock that it holds already.
                with suppress(BlockingIOError, PermissionError):
                    self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, index)
                    self._held.add(index)
                    return index
        return None

    def _lock(self, operation: int, index: int) -> None:
        if self._file:
            fcntl.lockf(self._file, operation, 1, index)

    def _count(self, change: int) -> None:
        self._waiting += change
        self._on_waiting(self._waiting)
