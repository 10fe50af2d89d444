"""The signals that ask a command to stop, and the one that stops its children if it dies."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def ending_with_us(number: int) -> Callable[[], None] | None:
    """A `preexec_fn` under which a child gets this signal if we die, however we die."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl  # looked up before the fork
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))


def is_urgent(received: list[int]) -> bool:
    """Ctrl-C, or a second signal, does not wait for running requests."""
    return signal.SIGINT in received or len(received) > 1


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Catch the stop signals, and give the block a list of those that have arrived."""
    received: list[int] = []
    with _handled_by(received.append):
        yield received


@contextmanager
def exiting_on_signals(before_exit: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Make a stop signal raise an exception. By default it skips all clean-up, and a container's PID 1 ignores it."""

    def stop(number: int) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        before_exit()
        raise SystemExit(128 + number)

    with _handled_by(stop):
        yield


@contextmanager
def _handled_by(handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that thread may set handlers.
        yield
        return
    stops = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stops.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in stops}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
