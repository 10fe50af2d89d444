"""Keeps a server in the foreground until a signal asks it to stop."""

import signal
import time
from collections.abc import Callable

from .server import Server

_WATCH_SECONDS = 0.2


def run_in_foreground(server: Server, on_ready: Callable[[], None]) -> None:
    """Return after SIGINT, SIGTERM or SIGHUP. Raise LaunchError if the server ends by itself."""
    received: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stops.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stops}
    try:
        with server:
            if server.wait_until_ready(give_up=lambda: bool(received)):
                on_ready()
            while not received:
                server.check_alive()
                time.sleep(_WATCH_SECONDS)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
