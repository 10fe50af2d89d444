"""The addresses behind a name. They are looked up in a thread, so that a slow resolver blocks no event loop."""

import math
import socket
import threading
import time
from collections.abc import Callable

from ._targets import Target


class Lookup:
    def __init__(self, target: Target, report: Callable[[Target, list[str]], None]) -> None:
        """`report` is given each answer, as HOST:PORT. A failure reports nothing, so the last answer stands."""
        self.target = target
        self.problem = "the lookup has not finished"
        self.started_at = self.finished_at = -math.inf
        self._report = report
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start_if_older(self, seconds: float) -> None:
        if not self.is_running and time.monotonic() - self.finished_at >= seconds:
            self.started_at = time.monotonic()
            self._thread = threading.Thread(target=self._run, name="specserve-lookup", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            found = socket.getaddrinfo(self.target.host, self.target.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self.problem = str(error)
        else:
            hosts = dict.fromkeys(f"[{a[0]}]" if family == socket.AF_INET6 else a[0] for family, *_, a in found)
            if hosts:
                self._report(self.target, [f"{host}:{self.target.port}" for host in hosts])
        self.finished_at = time.monotonic()
