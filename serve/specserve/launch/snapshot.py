"""A server's own copy of a repository, which a later build or pull into the folder cannot change.

Code, configuration and the tokenizer may be read at any time, so they are copied. Weights are too large for that, and
get symbolic links. They are read or opened while the model loads, and an open file outlives its name.
"""

import os
import shutil
from pathlib import Path

from ..runtime.api.manifest import OWN_PREFIX, STAGING
from .endpoints import LaunchError

COPIED_BYTES = 64 * 2**20  # the most that is copied, with the smallest files first
_SKIPPED = {STAGING, "__pycache__"}


def take_snapshot(root: Path, snapshot: Path) -> None:
    """Copy the repository at the absolute path `root` to `snapshot`, which must not exist yet."""
    try:
        room = COPIED_BYTES
        for size, name in sorted(_mirror_folders(root, snapshot)):
            # `LocalClient` also runs on Windows, where only an administrator may make links.
            if (size <= room and _may_be_copied(root / name)) or os.name == "nt":
                shutil.copy(root / name, snapshot / name)
                room -= size
            else:
                (snapshot / name).symlink_to(root / name)
    except OSError as error:
        raise LaunchError(
            f"The small files of {root} could not be copied to {snapshot}: {error}. "
            f"Set TMPDIR to a folder with {COPIED_BYTES // 2**20} MiB free."
        ) from error


def _mirror_folders(root: Path, snapshot: Path) -> list[tuple[int, Path]]:
    """Make the same folders, and return each file's size and its path from the root."""
    files = []
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = set(folders) - _SKIPPED
        (snapshot / Path(parent).relative_to(root)).mkdir()
        paths = [Path(parent, name) for name in names if not name.startswith(OWN_PREFIX)]
        files += [(path.stat().st_size, path.relative_to(root)) for path in paths if path.is_file()]
    return files


def _may_be_copied(path: Path) -> bool:
    """A library stays where it is, because the temporary folder may be mounted with `noexec`."""
    return path.suffix != ".so" and os.access(path, os.R_OK)
