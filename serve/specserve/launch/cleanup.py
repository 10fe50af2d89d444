"""Ends a server's processes and removes its files.

`watcher.py` also runs this file as a program, so it imports only the standard library.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

TRITON_NAME = "tritonserver"
DISMISSED = "dismissed"

_MPIRUN_SECONDS = 3
_KILL_SECONDS = 10  # A process that is stuck in a driver cannot be killed.


def end_session(session: int) -> None:
    """Kill every process of a session, and wait until they have gone.

    A leader other than Triton is mpirun. It gets time to exit by itself, since it then removes its workers' files.
    """
    started = time.monotonic()
    while (running := dict(_running(session))) and (waited := time.monotonic() - started) < _KILL_SECONDS:
        for pid, name in running.items():
            if pid != session or name == TRITON_NAME or waited > _MPIRUN_SECONDS:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def remove_regions(prefix: str) -> None:
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        region.unlink(missing_ok=True)


def _running(session: int) -> Iterator[tuple[int, str]]:
    """The id and the name of each process that has not ended."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):  # It has just ended.
            if os.getsid(pid) == session:
                lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
                status = dict(line.partition(":\t")[::2] for line in lines)
                # A process shows as a zombie once its first thread has ended, while others may still run.
                if not status["State"].startswith("Z") or int(status.get("Threads", 1)) > 1:
                    yield pid, status["Name"]


def _watch(folder: str, shm_prefix: str = "") -> None:
    """The input has a session's id on each line. If it closes without a dismissal, its writer has died."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # systemd signals every process of a service.
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # As an orphan, the watcher also survives a tool that kills a whole tree of processes.
        return
    sessions = []
    for line in sys.stdin:
        if line.strip() == DISMISSED:
            return
        sessions.append(int(line))
    for session in sessions:
        end_session(session)
    if shm_prefix:
        remove_regions(shm_prefix)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
