"""Keeps a server in the foreground until a signal asks it to stop."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..cli.progress import say
from .server import Server
from .signals import caught_signals, is_urgent

_WATCH_SECONDS = 0.1

Companion = AbstractContextManager[Callable[[], None]]  # runs while the server does, and gives a check that it is alive


def run_in_foreground(
    server: Server, on_ready: Callable[[], None], drain_seconds: float = 0, companion: Companion | None = None
) -> None:
    """Return after SIGINT, SIGTERM or SIGHUP. Raise LaunchError if the server ends by itself."""
    with caught_signals() as received, server:
        if not server.wait_until_ready(give_up=lambda: bool(received)):
            return
        with companion or nullcontext(lambda: None) as check_companion:
            on_ready()
            while not received:
                server.check_alive()
                check_companion()
                time.sleep(_WATCH_SECONDS)
            deadline = time.monotonic() + drain_seconds
            if not (was_idle := server.drain(give_up=lambda: is_urgent(received) or time.monotonic() >= deadline)):
                server.kill()  # This comes before the companion stops, so that it can pass the error on to its callers.
                say("Stopping with requests still running.")
        # With no answer to cut, an engine gets a few seconds to stop its own workers, even after Ctrl-C.
        if was_idle and server.launch.has_workers:
            server.drain(give_up=lambda: len(received) > 1)
