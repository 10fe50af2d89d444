"""A server's temporary folder. If its watcher was killed with it, the next server removes what it left."""

import fcntl
import os
import shlex
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .cleanup import remove_regions

_PREFIX = "specserve-server-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The folder is locked while it is in use. That also keeps systemd from clearing out its old files."""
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
    """How the names of this server's shared memory regions begin. They are removed with the folder."""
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
    """The subfolders go before the mark, so that the next server finishes a removal that was killed."""
    with suppress(OSError):
        remove_regions(shm_prefix(folder))
        for entry in folder.iterdir():
            if entry.name != mark:
                shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _plain_temp() -> Path:
    """A temporary folder whose name survives the shell through which Triton starts its Python."""
    folder = tempfile.gettempdir()
    return Path(folder if shlex.quote(folder) == folder else "/tmp")
