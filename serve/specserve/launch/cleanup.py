"""Leaves nothing of a server behind: not its processes, its temporary folder or its shared memory.

A server cleans up as it stops. If it is killed, a watcher process does that, and if the watcher is killed too, the next
server removes the files. The watcher runs this file as a program, so it imports only the standard library.
"""

import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TRITON_NAME = "tritonserver"
_DISMISSED = "dismissed"

_PREFIX = "specserve-server-"
_MPIRUN_SECONDS = 3
_KILL_SECONDS = 10  # A process that is stuck in a driver cannot be killed.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A server's temporary folder. It is locked while in use, which also keeps systemd from removing its old files."""
    parent = _plain_temp()
    # A lock on a folder is seen only on this machine, and other machines may share the parent.
    mark = f"locked-on-{socket.gethostname()}"
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or another user's.
            if other.lstat().st_uid == os.getuid() and (other / mark).exists():
                with _locked(other):
                    _remove(other, mark)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _locked(folder):
        try:
            (folder / mark).touch()
            yield folder
        finally:
            _remove(folder, mark)


def shm_prefix(scratch: Path) -> str:
    """The prefix of the names of this server's shared memory regions, which are removed with its folder."""
    return f"specserve_{scratch.name.removeprefix(_PREFIX)}_"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(folder: Path, mark: str) -> None:
    """The marker file is removed last, so that the next server finishes a removal that was interrupted."""
    with suppress(OSError):
        _remove_regions(shm_prefix(folder))
        for entry in folder.iterdir():
            if entry.name != mark:
                shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _plain_temp() -> Path:
    """A temporary folder whose name survives the shell through which Triton starts its Python."""
    folder = tempfile.gettempdir()
    return Path(folder if shlex.quote(folder) == folder else "/tmp")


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


def _remove_regions(prefix: str) -> None:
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


@contextmanager
def cleaned_if_killed(folder: Path, shm_prefix: str = "") -> Iterator[Callable[[int], None]]:
    """If this process dies in the block, the folder and the shared memory regions are removed.

    The block gets a function that takes the id of a session, whose processes are then ended first.
    """
    command = [sys.executable, "-I", "-S", __file__, str(folder.absolute()), shm_prefix]
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to our process group must not reach it.
    ) as starter:
        starter.wait()

        def tell(message: object) -> None:
            assert starter.stdin
            with suppress(BrokenPipeError):  # The server can run without its watcher.
                starter.stdin.write(f"{message}\n".encode())

        try:
            yield tell
        finally:
            tell(_DISMISSED)
            assert starter.stdout
            starter.stdout.read()  # This returns when the watcher has gone.


def _watch(folder: str, shm_prefix: str = "") -> None:
    """The watcher. Each line of its input is a session's id. If that ends with no dismissal, the server has died."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # systemd signals every process of a service.
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # As an orphan, the watcher also survives a tool that kills a whole tree of processes.
        return
    sessions = []
    for line in sys.stdin:
        if line.strip() == _DISMISSED:
            return
        sessions.append(int(line))
    for session in sessions:
        end_session(session)
    if shm_prefix:
        _remove_regions(shm_prefix)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
