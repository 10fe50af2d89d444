"""Finding a server's processes, and tying a child's life to ours."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Process:
    pid: int
    name: str  # It may be cut to 15 characters.
    dead: bool  # ended, and not yet reaped by its parent


def session_processes(session: int) -> list[Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):  # It has just ended, or is another user's.
            if os.getsid(pid) == session:
                process = psutil.Process(pid)
                found.append(Process(pid, process.name(), process.status() == psutil.STATUS_ZOMBIE))
    return found


def ending_with_us(number: int) -> Callable[[], None] | None:
    """A `preexec_fn` under which a child gets this signal if we die, however we die."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl  # looked up before the fork
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))
