"""Keeps copies of a checkpoint from users who cannot read the checkpoint itself.

Copies are hidden inside a private folder. Their own modes are left alone, because hard links share one mode.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import BuildError

READ_BY_ALL = stat.S_IRGRP | stat.S_IROTH
_ENTERED_BY_ALL = stat.S_IXGRP | stat.S_IXOTH


def private_path(files: Iterable[Path], copies: Path | None) -> Path | None:
    """The file, or the folder above it, that keeps some user from reading one of the files.

    `copies` is where they are copied to. A folder that is above both hides both, so it does not count. Without
    `copies`, no folder counts.
    """
    if os.name != "posix":  # Modes mean nothing there, and a copy gets its folder's access list.
        return None
    shared = {copies.resolve(), *copies.resolve().parents} if copies else set()
    for file in map(Path.resolve, files):
        # A file that has been deleted since it was read may have been private.
        if not file.exists() or file.stat().st_mode & READ_BY_ALL != READ_BY_ALL:
            return file
        for folder in file.parents if copies else ():
            if folder not in shared and folder.stat().st_mode & _ENTERED_BY_ALL != _ENTERED_BY_ALL:
                return folder
    return None


def make_private(path: Path) -> None:
    """Let only the owner use a file or a folder. Some file systems refuse that, or ignore it."""
    if _is_open(path):
        with suppress(OSError):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o077)


def require_private(folder: Path, advice: str) -> None:
    make_private(folder)
    if _is_open(folder):
        raise BuildError(
            f"The model is private, but {folder} cannot be closed to other users: it is not yours, or its file system "
            f"keeps no permissions. {advice}, or let everyone read the model."
        )


def _is_open(path: Path) -> bool:
    return os.name == "posix" and bool(path.stat().st_mode & 0o077)
