"""Notices the death of a stub, which is the process that runs the Python of one model instance.

Triton never restarts one. Triton 2.51 leaves it a zombie and says that it is ready. Current releases reap it at the
next ready check, so that it is simply gone.
"""

import time
from contextlib import suppress

import psutil

from .processes import session_processes

_NAME = "triton_python"
_SCAN_SECONDS = 1.0


class Stubs:
    def __init__(self, session: int) -> None:
        self._session = session
        self._loaded: list[psutil.Process] | None = None
        self._expected = 0
        self._zombies: set[int] = set()
        self._next_scan = 0.0

    def note_loaded(self, expected: int) -> None:
        """Every model has loaded, so the stubs that exist now must last as long as the server.

        Another program's ready check may already have had one reaped, and there are then fewer than `expected`.
        """
        if self._loaded is None:
            self._loaded, self._expected = self._find(), expected

    def one_has_died(self) -> bool:
        if self._loaded is not None:
            return len(self._loaded) < self._expected or any(map(_has_ended, self._loaded))
        if time.monotonic() < self._next_scan:
            return False
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        # While it loads, Triton ends some stubs itself, such as the one that completes a model's configuration.
        # It reaps those at once, so they are not seen twice.
        before, self._zombies = self._zombies, {stub.pid for stub in self._find() if _has_ended(stub)}
        return bool(before & self._zombies)

    def _find(self) -> list[psutil.Process]:
        named = {process.pid for process in session_processes(self._session) if process.name.startswith(_NAME)}
        found = []
        for pid in named:
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).ppid() not in named:  # A stub's forks have its name too.
                    found.append(process)
        return found


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
