"""Checks that a repository's files are as they were built, and that it is not replaced while it is being loaded."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..cli.progress import waiting
from ..runtime.api.manifest import FILE_NAME, Manifest, RepositoryError

_SLOW_CHECK_BYTES = 4 * 2**30

FileRecords = dict[str, dict[str, Any]]  # a path within the folder -> its size and sha256


def file_stamp(status: os.stat_result) -> tuple[int, int, int]:
    """A value that changes when the file is edited or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def sha256_of(path: Path) -> str:
    return hash_file(path).hexdigest()


def hash_file(path: Path) -> "hashlib._Hash":
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest


def record_files(folder: Path, known: FileRecords | None = None) -> FileRecords:
    """Record the size and digest of every file below `folder`. Files that are already `known` are not read."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        name: (known or {}).get(name) or {"size": path.stat().st_size, "sha256": sha256_of(path)}
        for name, path in files.items()
    }


def check_files(root: Path, manifest: Manifest, checksums: bool) -> None:
    """Raise unless a repository's files are as they were built. A config.pbtxt may be tuned by hand."""
    again = "Copy it again, or build or pull it again with --force."
    built = {root / name: record for name, record in manifest.files.items() if not name.endswith(".pbtxt")}
    for path in (root / name for name in manifest.files):
        if not path.is_file() or (path in built and built[path]["size"] != path.stat().st_size):
            raise RepositoryError(f"{path} is missing or not the size that was built. {again}")
    if checksums:
        large = sum(record["size"] for record in built.values()) > _SLOW_CHECK_BYTES
        with waiting("Checking the repository's files") if large else nullcontext(), ThreadPoolExecutor(8) as pool:
            for path, digest in zip(built, pool.map(sha256_of, built), strict=True):
                if digest != built[path]["sha256"]:
                    raise RepositoryError(f"{path} is damaged: its SHA-256 is not the one that was built. {again}")


class ReplacementGuard:
    """Notices a repository that is replaced while it is being read, which could mix the files of two models.

    Create it before the first read. It watches the manifest, which a build or a pull removes before any other file.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._first = self._identity()

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Check at the end of the block. If the block failed, a replaced repository is the better explanation."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self._identity() != self._first:
            raise RepositoryError(f"{self._root} was replaced while it was being loaded. Start again.")

    def _identity(self) -> tuple[int, int, int] | None:
        try:
            return file_stamp((self._root / FILE_NAME).stat())
        except OSError:
            return None
