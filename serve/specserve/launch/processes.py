"""The processes of a running server, read from /proc."""

from dataclasses import dataclass
from pathlib import Path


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
