"""Writes `--out`. An interrupted build never looks finished, and nothing of the user's is lost unasked."""

import os
import shutil
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.launch.integrity import FileRecords, file_stamp, record_files, sha256_of
from specserve.runtime.api.files import writing_to
from specserve.runtime.api.manifest import FILE_NAME, OWN_PREFIX, STAGING

from ..errors import RecipeError
from .cache import Entry, read_json, waiting_lock, write_json
from .privacy import READ_BY_ALL, make_private, require_private

# Like STAGING, the lock is inside the folder, which may be a mount point with a read-only parent.
_LOCK = f"{OWN_PREFIX}lock"
# A pull gathers its files at the top of the folder, where Triton ignores files, so the old contents can be served.
PART = f"{OWN_PREFIX}part-"
_PULL_LOCK = f"{OWN_PREFIX}pull-lock"
# This file records which model the folder is for, and a copy of the manifest, so that an edit of that is noticed.
_WRITTEN = f"{OWN_PREFIX}written"
_IGNORED = {"__pycache__", ".DS_Store", "lost+found"}
# Files that people edit are copied. Through a hard link, an edit would reach the cache and every other repository.
_EDITABLE_SUFFIXES = (".json", ".jinja", ".pbtxt", ".py", ".c", ".h")


@dataclass(frozen=True)
class ModelIdentity:
    """Identifies the model that a folder is for. Other settings, another draft or newer weights do not change it."""

    name: str
    target: str  # a hub id, or a folder's name
    place: str | None = None  # identifies that folder's whole path, since many are named `final`
    weights: Callable[[], str | None] = lambda: None  # identifies the weights' content, and may be slow

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "ModelIdentity | None":
        target = manifest.get("target")
        return cls(str(manifest.get("name")), str(target.get("model"))) if isinstance(target, dict) else None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ModelIdentity":
        return cls(data["name"], data["target"], data["place"], lambda: data["weights"])

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "target": self.target, "place": self.place, "weights": self.weights()}

    def refuse_replacing(self, old: "ModelIdentity | None", where: str, advice: str) -> None:
        if old is None:
            return
        moved = bool(old.place and self.place and old.place != self.place)
        same_target = old.target == self.target and not moved
        if old.name != self.name or not (same_target or (old.weights() and old.weights() == self.weights())):
            detail = ", from another folder of that name" if moved and old.target == self.target else ""
            raise RecipeError(
                f"{where} holds {old.name!r} (target {old.target!r}), and this is a different model: {self.name!r} "
                f"(target {self.target!r}{detail}). Nothing was changed. {advice}, or pass --force to replace it."
            )


@dataclass
class Output:
    """A folder to write, with the rules for replacing what it holds."""

    folder: Path
    model: ModelIdentity | None = None
    force: bool = False  # whether edits and another model may be replaced
    private: bool = False  # whether only the owner may read what is written
    _digests: dict[tuple[Path, int, int, int], str] = field(default_factory=dict, init=False)

    def check(self) -> None:
        """Raise unless the folder is absent, empty, or an earlier build that may be replaced."""
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise RecipeError(f"--out {folder} is a file. Name a folder that is new, empty, or an earlier build.")
        # Another build may be half way through.
        with _locked(folder) if (folder / _LOCK).exists() or (folder / STAGING).exists() else nullcontext():
            self.refuse_losses()

    def refuse_losses(self) -> None:
        folder = self.folder
        for path in unlisted_files(folder):
            raise RecipeError(
                f"--out {folder} holds {path.relative_to(folder)}, which specserve did not write and never deletes, "
                "even with --force. Name a new or empty folder, or move that away."
            )
        if self.force or not _contents(folder):
            return
        written, manifest = read_json(folder / _WRITTEN), folder / FILE_NAME
        if self.model and (manifest.exists() or not (folder / STAGING).exists()):  # A killed swap left no model.
            old = (
                ModelIdentity.from_json(written["model"])
                if written.get("model")
                else ModelIdentity.of(read_json(manifest))
            )
            self.model.refuse_replacing(old, f"--out {folder}", "Name another --out")
        edited = self._edited_files()
        if written and manifest.exists() and read_json(manifest) != written.get("manifest"):
            edited.append(manifest)
        if edited:
            more = f", like {len(edited) - 1} more of its files" if edited[1:] else ""
            raise RecipeError(
                f"{edited[0]} was edited or damaged after it was built{more}. Nothing was changed. "
                "Name another --out, or pass --force to discard the changes."
            )

    def _edited_files(self) -> list[Path]:
        built: dict[Path, set[str]] = {}
        for files in _listings(self.folder).values():
            for name, record in files.items():
                built.setdefault(self.folder / name, set()).add(record["sha256"])
        paths = [path for path in built if path.is_file()]
        with ThreadPoolExecutor(8) as pool:
            digests = pool.map(self._digest, paths)
            return [path for path, digest in zip(paths, digests, strict=True) if digest not in built[path]]

    def _digest(self, path: Path) -> str:
        """The folder is checked before the work and again after it, but its weights are read only once."""
        if (stamp := (path, *file_stamp(path.stat()))) not in self._digests:
            self._digests[stamp] = sha256_of(path)
        return self._digests[stamp]


class Staging:
    """Collects the folder's next contents, before they are swapped in."""

    def __init__(self, root: Path, private: bool) -> None:
        self.root = root
        self.manifest: Mapping[str, Any] = {}
        self._private = private
        self._known: FileRecords = {}
        self._verbatim: bytes | None = None

    def add(self, entry: Entry, destination: str) -> None:
        """Hard-link a cache entry's files if possible. Files from elsewhere may be edited later, so they are copied."""
        for name, record in entry.files.items():
            self._put(entry.path / name, f"{destination}/{name}", link=bool(entry.key))
            self._known[f"{destination}/{name}"] = record

    def copy_of(self, manifest: bytes, files: Mapping[str, Path]) -> None:
        """Stage files that were checked against a manifest, which is kept byte for byte."""
        self._verbatim = manifest
        for name, source in files.items():
            self._put(source, name, link=True)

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
            privacy = {"private": True} if self._private else {}  # for `pull`, since a bucket keeps no modes
            write_json(path, {**self.manifest, **privacy, "files": self.file_records()})

    def _put(self, source: Path, name: str, link: bool) -> None:
        # A hard link shares its source's mode, so the file is copied if that mode would let fewer users read it.
        lacking = self.root.stat().st_mode & READ_BY_ALL & ~source.stat().st_mode
        link_or_copy(source, self.root / name, link and (self._private or not lacking))


def link_or_copy(source: Path, destination: Path, link: bool = True) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if link and destination.suffix not in _EDITABLE_SUFFIXES:
        with suppress(OSError):
            os.link(source, destination)
    if not destination.exists():
        shutil.copyfile(source, destination)


@contextmanager
def replacing(out: Output) -> Iterator[Staging]:
    """Stage new contents for the folder, and swap them in if the block succeeds."""
    out.check()
    folder, area = out.folder, out.folder / STAGING
    with _writing_into(folder), _locked(folder):
        _clear_remains(folder)
        try:
            area.mkdir()
            if out.private:
                require_private(area, "Name another --out")
            staging = Staging(area / "new", out.private)
            staging.root.mkdir()
            yield staging
            staging.write_manifest(area / "new.json")
            model = out.model and out.model.to_json()
            write_json(area / _WRITTEN, {"version": 1, "model": model, "manifest": read_json(area / "new.json")})
            out.refuse_losses()
        except BaseException:
            shutil.rmtree(area, ignore_errors=True)
            raise
        entries = list(staging.root.iterdir())
        for entry in (*entries, area / "new.json", area / _WRITTEN) if out.private else ():
            make_private(entry)  # The folder itself may be the user's own, or a mount point, so its mode stays.
        # The old manifest is removed first and the new one added last, so a killed swap leaves no manifest.
        if (folder / FILE_NAME).exists():
            (folder / FILE_NAME).replace(area / "old.json")
        _remove_contents(folder)
        for entry in entries:
            entry.rename(folder / entry.name)
        (area / _WRITTEN).replace(folder / _WRITTEN)
        (area / "new.json").replace(folder / FILE_NAME)
        shutil.rmtree(area)


@contextmanager
def gathering(out: Output, files: FileRecords) -> Iterator[None]:
    """Let one pull at a time keep PART files in the folder. If it fails, they stay for the next one."""
    out.check()
    folder = out.folder
    with _writing_into(folder), waiting_lock(folder / _PULL_LOCK, f"Waiting for another pull into {folder}"):
        with _locked(folder):
            _clear_remains(folder)
            if out.private:  # This finds out, before any part is written, whether the file system keeps modes.
                (folder / STAGING).mkdir()
                require_private(folder / STAGING, "Name another --out")
                (folder / STAGING).rmdir()
        remove_parts(folder, keep={record["sha256"] for record in files.values()})
        yield
        remove_parts(folder)


def remove_parts(folder: Path, keep: Container[str] = ()) -> None:
    for part in folder.glob(f"{PART}*"):
        if part.name.removeprefix(PART) not in keep:
            part.unlink()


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
    own = {STAGING, _LOCK, _PULL_LOCK, _WRITTEN, *_IGNORED}
    entries = folder.iterdir() if folder.is_dir() else ()
    return [entry for entry in entries if entry.name not in own and not entry.name.startswith(PART)]


def _remove_contents(folder: Path) -> None:
    for entry in _contents(folder):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def unlisted_files(folder: Path) -> Iterator[Path]:
    """The files, folders and links that no build put there."""
    ours: set[Path] = set()
    for listing, files in _listings(folder).items():
        for name in files:
            ours.update([folder / name, *(folder / name).parents])
        if files and listing in (FILE_NAME, _WRITTEN):
            ours.add(folder / FILE_NAME)
    pending = _contents(folder)
    while pending:
        path = pending.pop()
        if path not in ours or path.is_symlink():
            yield path
        elif path.is_dir():
            pending += [entry for entry in path.iterdir() if entry.name not in _IGNORED]


def _listings(folder: Path) -> dict[str, FileRecords]:
    """The file lists of the current build, and of the old and new builds if a swap was killed."""
    manifests = {name: read_json(folder / name) for name in (FILE_NAME, f"{STAGING}/old.json", f"{STAGING}/new.json")}
    manifests[_WRITTEN] = read_json(folder / _WRITTEN).get("manifest", {})
    return {name: _listed_files(manifest) for name, manifest in manifests.items()}


def _listed_files(manifest: Mapping[str, Any]) -> FileRecords:
    try:
        files = {name: {"sha256": str(record["sha256"])} for name, record in manifest["files"].items()}
        return files if manifest["format"].startswith("specserve-") else {}
    except (LookupError, TypeError, AttributeError):
        return {}
