"""Writes `--out`. An interrupted build never looks finished, and files that we did not write are not touched."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specserve.integrity import FileRecords, record_files, sha256_of
from specserve.runtime.api.manifest import FILE_NAME, STAGING

from ..errors import RecipeError
from .cache import Entry, waiting_lock, write_json

# Like STAGING it is inside the folder, which may be a mount point that cannot be renamed or written beside.
_LOCK = ".specserve-lock"
_LITTER = {"__pycache__", ".DS_Store", "lost+found"}


class Staging:
    """The folder's next contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest: Mapping[str, Any] = {}
        self._known: FileRecords = {}

    def add(self, entry: Entry, destination: str) -> None:
        """Hard-link a cache entry's files if possible. Files from elsewhere may be edited later, so they are copied."""
        for name, record in entry.files.items():
            path = self.root / destination / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if entry.key:
                with suppress(OSError):
                    os.link(entry.path / name, path)
            if not path.exists():
                shutil.copyfile(entry.path / name, path)
            self._known[f"{destination}/{name}"] = record

    def replace(self, name: str, content: Mapping[str, Any]) -> None:
        """Write a JSON file in place of any that was added under that name."""
        write_json(self.root / name, content)
        self._known.pop(name, None)

    def file_records(self) -> FileRecords:
        return record_files(self.root, self._known)


def check_output(folder: Path) -> None:
    """Raise unless the folder is absent, empty, or holds only what an earlier build wrote."""
    if folder.exists() and not folder.is_dir():
        raise RecipeError(f"--out {folder} is a file. Name a folder that is new, empty, or an earlier build.")
    if (folder / _LOCK).exists() or (folder / STAGING).exists():
        with _locked(folder):  # another build may be half way through
            _refuse_foreign_files(folder)
    else:
        _refuse_foreign_files(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Staging]:
    """Stage new contents for the folder, and swap them in if the block ends well."""
    check_output(folder)
    folder.mkdir(parents=True, exist_ok=True)
    area = folder / STAGING
    with _locked(folder):
        if not (folder / FILE_NAME).exists():
            # A swap was killed. Its files must go before the staging lists that mark them as ours.
            _remove_contents(folder)
        shutil.rmtree(area, ignore_errors=True)
        staging = Staging(area / "new")
        staging.root.mkdir(parents=True)
        try:
            yield staging
            write_json(area / "new.json", {**staging.manifest, "files": staging.file_records()})
            _refuse_foreign_files(folder)
        except BaseException:
            shutil.rmtree(area, ignore_errors=True)
            raise
        # The old manifest is removed first and the new one added last, so a killed swap leaves no manifest.
        if (folder / FILE_NAME).exists():
            (folder / FILE_NAME).replace(area / "old.json")
        _remove_contents(folder)
        for entry in list(staging.root.iterdir()):
            entry.rename(folder / entry.name)
        (area / "new.json").replace(folder / FILE_NAME)
        shutil.rmtree(area)


def _locked(folder: Path) -> Any:
    return waiting_lock(folder / _LOCK, f"Waiting for another build into {folder}")


def _contents(folder: Path) -> list[Path]:
    own = {STAGING, _LOCK, *_LITTER}
    return [entry for entry in folder.iterdir() if entry.name not in own] if folder.is_dir() else []


def _remove_contents(folder: Path) -> None:
    for entry in _contents(folder):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _refuse_foreign_files(folder: Path) -> None:
    ours: set[Path] = set()
    for manifest in (folder / FILE_NAME, folder / STAGING / "old.json", folder / STAGING / "new.json"):
        for name, record in _listed_files(manifest).items():
            ours.update([manifest, folder / name, *(folder / name).parents])
            tunable = name.endswith(".pbtxt") and manifest.parent == folder and (folder / name).is_file()
            if tunable and sha256_of(folder / name) != record["sha256"]:
                raise RecipeError(
                    f"{folder / name} was edited after it was built. Move it away, or name another --out."
                )
    pending = _contents(folder)
    while pending:
        path = pending.pop()
        if path not in ours or path.is_symlink():
            raise RecipeError(
                f"--out {folder} holds {path.relative_to(folder)}, which specserve did not write, "
                "so it was left alone. Name a new or empty folder, or move that away."
            )
        if path.is_dir():
            pending += [entry for entry in path.iterdir() if entry.name not in _LITTER]


def _listed_files(manifest: Path) -> FileRecords:
    try:
        data = json.loads(manifest.read_bytes())
        return dict(data["files"]) if data["format"].startswith("specserve-") else {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
