"""Ends a process whose Python has deadlocked, so that the server is restarted and does not hang for ever.

Triton's Python backend can take three locks in a cycle. A thread that wakes to read a streamed BLS response
holds that stream's lock and waits for the GIL. Triton's thread that brings the stream's next response holds
the lock of all streams and waits for that one. A thread whose own BLS call has just been answered holds the
GIL and waits for the lock of all streams. Triton goes on saying that it is ready.
"""

import faulthandler
import threading

_SECONDS = 30.0


class Watchdog:
    """If no Python code runs for `seconds`, prints every thread's stack and exits with status 1."""

    def __init__(self, seconds: float = _SECONDS) -> None:
        self._seconds = seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._postpone, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _postpone(self) -> None:
        while not self._closed.is_set():
            faulthandler.dump_traceback_later(self._seconds, exit=True)  # its timer needs no GIL
            self._closed.wait(self._seconds / 10)
        faulthandler.cancel_dump_traceback_later()
