"""The signals that ask a foreground command to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


def is_urgent(received: list[int]) -> bool:
    """Ctrl-C, or a second signal, does not wait for running requests."""
    return signal.SIGINT in received or len(received) > 1


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """The signals to stop that have come so far."""
    received: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stops.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stops}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
