"""Reads JSON files that may be nested too deeply, and writes to disks that may be full.

The system's own error names no file when a write fails, and names the source when a copy does.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import SpecserveError

MAX_DEPTH = 128  # Copying or printing a value recurses too, and overflows the stack sooner than parsing it does.
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_BYTES = 2**20


class DiskFull(SpecserveError, OSError):
    def __init__(self, folder: Path, number: int = errno.ENOSPC, variable: str | None = None) -> None:
        """`variable` is the environment variable that chooses the folder."""
        super().__init__(number, os.strerror(number))
        self.folder = folder
        self._advice = f"or set {variable} to another folder" if variable else "and run this again"

    def __str__(self) -> str:
        return f"Cannot write to {self.folder}: {self.strerror}. Make room there, {self._advice}."


@contextmanager
def writing_to(folder: Path, variable: str | None = None) -> Iterator[None]:
    """Raise DiskFull for this folder if the block runs out of space, unless an inner block has named another."""
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        if any(isinstance(each, DiskFull) and not each.folder.is_relative_to(folder) for each in causes):
            raise
        if number := _lack_of_room(causes):
            raise DiskFull(folder, number, variable) from error
        raise


def blame_if_full(folder: Path, variable: str | None = None) -> None:
    """Call this after a child process fails. If the folder is full, the child may have had no room to say so."""
    usage = shutil.disk_usage(folder)
    if usage.free < _FULL_BYTES < usage.total:  # Some network file systems give 0 for both.
        raise DiskFull(folder, errno.ENOSPC, variable)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing_to(path.absolute().parent):
            yield partial
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def users_file(path: Path) -> Iterator[Path]:
    """Like `whole_file`, but it writes through a link or to a device, and keeps an existing file's permissions."""
    if path.exists() and not (path.is_file() and os.access(path.resolve().parent, os.W_OK)):
        with writing_to(path):
            yield path
        return
    with whole_file(path.resolve()) as partial:
        if path.exists():
            partial.touch(0o600)  # The file may be private, and gets its mode only once it is written.
        yield partial
        if path.exists():
            shutil.copymode(path, partial)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _lack_of_room(causes: list[BaseException]) -> int | None:
    """Find the errno by its message, which is all that Rust libraries, child processes and shutil.copytree pass on."""
    words = " ".join(map(str, causes)).replace("NoSpaceLeft", os.strerror(errno.ENOSPC))  # NoSpaceLeft is Zig's name.
    return next((number for number in _NO_ROOM if os.strerror(number) in words), None)


def parse_json(content: str | bytes) -> Any:
    """Like json.loads, but deep nesting is a ValueError too."""
    try:
        return checked_depth(json.loads(content))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def checked_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, (list, dict))]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)
