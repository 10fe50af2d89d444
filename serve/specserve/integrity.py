"""Sizes and digests of the files in a folder."""

import hashlib
from pathlib import Path
from typing import Any

FileRecords = dict[str, dict[str, Any]]  # a path within the folder -> its size and sha256


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def record_files(folder: Path, known: FileRecords | None = None) -> FileRecords:
    """Describe every file below `folder`, reading only those that are not already `known`."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        name: (known or {}).get(name) or {"size": path.stat().st_size, "sha256": sha256_of(path)}
        for name, path in files.items()
    }
