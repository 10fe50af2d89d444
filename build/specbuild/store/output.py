"""Writes `--out`. An interrupted build never looks finished, and files that we did not write are not touched."""

import os
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specserve.integrity import FileRecords, record_files, sha256_of
from specserve.progress import say
from specserve.runtime.api.disk import writing_to
from specserve.runtime.api.json_files import parse_json
from specserve.runtime.api.manifest import FILE_NAME, OWN_PREFIX, STAGING

from ..errors import RecipeError
from .cache import Entry, read_json, waiting_lock, write_json

# Like STAGING it is inside the folder, which may be a mount point that cannot be renamed or written beside.
_LOCK = f"{OWN_PREFIX}lock"
# A pull gathers its files at the top of the folder, where Triton ignores files, so the old contents can be served.
PART = f"{OWN_PREFIX}part-"
_PULL_LOCK = f"{OWN_PREFIX}pull-lock"
_LITTER = {"__pycache__", ".DS_Store", "lost+found"}


class Staging:
    """The folder's next contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest: Mapping[str, Any] = {}
        self._known: FileRecords = {}
        self._verbatim: bytes | None = None

    def add(self, entry: Entry, destination: str) -> None:
        """Hard-link a cache entry's files if possible. Files from elsewhere may be edited later, so they are copied."""
        for name, record in entry.files.items():
            link_or_copy(entry.path / name, self.root / destination / name, link=bool(entry.key))
            self._known[f"{destination}/{name}"] = record

    def copy_of(self, manifest: bytes, files: Mapping[str, Path]) -> None:
        """Stage files that were checked against a manifest, which is kept byte for byte."""
        self._verbatim = manifest
        for name, source in files.items():
            link_or_copy(source, self.root / name)

    def replace(self, name: str, content: Mapping[str, Any]) -> None:
        """Write a JSON file in place of any that was added under that name."""
        write_json(self.root / name, content)
        self._known.pop(name, None)

    def file_records(self) -> FileRecords:
        return record_files(self.root, self._known)

    def write_manifest(self, path: Path) -> None:
        if self._verbatim:
            path.write_bytes(self._verbatim)
        else:
            write_json(path, {**self.manifest, "files": self.file_records()})


def link_or_copy(source: Path, destination: Path, link: bool = True) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with suppress(OSError):
            os.link(source, destination)
    if not destination.exists():
        shutil.copyfile(source, destination)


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
    area = folder / STAGING
    with _writing_into(folder), _locked(folder):
        _clear_remains(folder)
        staging = Staging(area / "new")
        staging.root.mkdir(parents=True)
        try:
            yield staging
            staging.write_manifest(area / "new.json")
            _refuse_foreign_files(folder)
        except BaseException:
            shutil.rmtree(area, ignore_errors=True)
            raise
        say_if_another_model(str(folder), read_json(folder / FILE_NAME), read_json(area / "new.json"))
        # The old manifest is removed first and the new one added last, so a killed swap leaves no manifest.
        if (folder / FILE_NAME).exists():
            (folder / FILE_NAME).replace(area / "old.json")
        _remove_contents(folder)
        for entry in list(staging.root.iterdir()):
            entry.rename(folder / entry.name)
        (area / "new.json").replace(folder / FILE_NAME)
        shutil.rmtree(area)


@contextmanager
def gathering(folder: Path, files: FileRecords) -> Iterator[None]:
    """Let one pull at a time keep PART files in the folder. If it fails, they stay for the next one."""
    check_output(folder)
    with _writing_into(folder), waiting_lock(folder / _PULL_LOCK, f"Waiting for another pull into {folder}"):
        with _locked(folder):
            _clear_remains(folder)
        remove_parts(folder, keep={record["sha256"] for record in files.values()})
        yield
        remove_parts(folder)


def remove_parts(folder: Path, keep: Container[str] = ()) -> None:
    for part in folder.glob(f"{PART}*"):
        if part.name.removeprefix(PART) not in keep:
            part.unlink()


def say_if_another_model(place: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Compare two manifests."""
    if (before := _model_in(old)) and (after := _model_in(new)) and before != after:
        say(f"Warning: {place} held {before}. That is being replaced with a different model, {after}.")


def _model_in(manifest: Mapping[str, Any]) -> str | None:
    if not isinstance(target := manifest.get("target"), dict):
        return None
    revision = f"@{target['revision']}" if target.get("revision") else ""
    return f"{manifest.get('name')!r} (target {str(target.get('model')) + revision!r})"


def _clear_remains(folder: Path) -> None:
    if not (folder / FILE_NAME).exists():
        # A swap was killed. Its files must go before the staging lists that mark them as ours.
        _remove_contents(folder)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


@contextmanager
def _writing_into(folder: Path) -> Iterator[None]:
    with writing_to(folder.absolute()):
        folder.mkdir(parents=True, exist_ok=True)
        yield


def _locked(folder: Path) -> Any:
    return waiting_lock(folder / _LOCK, f"Waiting for another build into {folder}")


def _contents(folder: Path) -> list[Path]:
    own = {STAGING, _LOCK, _PULL_LOCK, *_LITTER}
    entries = folder.iterdir() if folder.is_dir() else ()
    return [entry for entry in entries if entry.name not in own and not entry.name.startswith(PART)]


def _remove_contents(folder: Path) -> None:
    for entry in _contents(folder):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _refuse_foreign_files(folder: Path) -> None:
    for name, record in _listed_files(folder / FILE_NAME).items():
        if name.endswith(".pbtxt") and (folder / name).is_file() and sha256_of(folder / name) != record["sha256"]:
            raise RecipeError(f"{folder / name} was edited after it was built. Move it away, or name another --out.")
    for path in unlisted_files(folder):
        raise RecipeError(
            f"--out {folder} holds {path.relative_to(folder)}, which specserve did not write, "
            "so it was left alone. Name a new or empty folder, or move that away."
        )


def unlisted_files(folder: Path) -> Iterator[Path]:
    """The files, folders and links that no build put there."""
    ours: set[Path] = set()
    for manifest in (folder / FILE_NAME, folder / STAGING / "old.json", folder / STAGING / "new.json"):
        for name in _listed_files(manifest):
            ours.update([manifest, folder / name, *(folder / name).parents])
    pending = _contents(folder)
    while pending:
        path = pending.pop()
        if path not in ours or path.is_symlink():
            yield path
        elif path.is_dir():
            pending += [entry for entry in path.iterdir() if entry.name not in _LITTER]


def _listed_files(manifest: Path) -> FileRecords:
    try:
        data = parse_json(manifest.read_bytes())
        return dict(data["files"]) if data["format"].startswith("specserve-") else {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
