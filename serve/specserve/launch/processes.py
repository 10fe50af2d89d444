"""Finding a server's processes in /proc, and tying a child's life to ours."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Process:
    pid: int
    name: str  # cut to 15 characters by the kernel
    dead: bool  # ended, and not yet reaped by its parent


def session_processes(session: int) -> list[Process]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, tail = path.read_text(errors="replace").rpartition(") ")
        except OSError:  # it has just gone
            continue
        fields = tail.split()
        if len(fields) > 3 and int(fields[3]) == session:
            found.append(Process(int(path.parent.name), head.partition("(")[2], fields[0] == "Z"))
    return found


def ending_with_us(number: int) -> Callable[[], None] | None:
    """A `preexec_fn` under which a child gets this signal if we die, however we die."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl  # looked up before the fork
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))
