"""The build cache. An entry is named by everything that went into it, and is whole or absent.

Only its owner may enter it, because private and public checkpoints with the same weights share their entries.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from specserve.cli.progress import say
from specserve.launch.integrity import FileRecords, record_files, sha256_of
from specserve.runtime.api.files import DiskFull, parse_json, whole_file, writing_to

from ..errors import BuildError
from .privacy import make_private, require_private

if TYPE_CHECKING:
    from .remote_cache import RemoteCache

VERSION = 1
_UNFINISHED = "unfinished"

Builds = Callable[[Path], FileRecords | None]  # It fills a folder, and may return file records that it already has.


class ForeignCache(BuildError, PermissionError):
    """The cache belongs to another user. This is an OSError too, for callers that can do without a cache."""


@dataclass(frozen=True)
class Entry:
    key: str  # empty for files that are not in the cache
    path: Path
    files: FileRecords
    hit: bool


@dataclass(frozen=True)
class EntrySummary:
    """One row of `specserve cache list`."""

    key: str
    kind: str
    label: str
    size: int
    last_used: float


class Cache:
    def __init__(self, root: Path | None = None, remote: "RemoteCache | None" = None) -> None:
        self._remote = remote
        default = os.environ.get("SPECSERVE_CACHE") or user_cache_path("specserve")
        self.root = Path(root or default).expanduser().absolute()
        self.entries = self.root / f"v{VERSION}"
        self._leases: ExitStack | None = None
        # Each opened checkpoint adds a function here. Given a folder for copies, it returns the path that makes the
        # checkpoint more private than that folder, if there is one.
        self.sources: list[Callable[[Path], Path | None]] = []

    @contextmanager
    def leasing(self) -> Iterator[None]:
        """Entries that are returned inside this block cannot be pruned until it ends."""
        with ExitStack() as self._leases:
            try:
                yield
            finally:
                self._leases = None

    def key(self, inputs: Mapping[str, Any]) -> str:
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]

    def path(self, key: str) -> Path:
        return self.entries / key / "files"

    def get_or_build(self, label: str, inputs: Mapping[str, Any], build: Builds) -> Entry:
        """Return the entry for `inputs`, calling `build` on an empty folder if neither cache has one."""
        key = self.key(inputs)
        with self.writing(), waiting_lock(self._lock_path(key), f"Waiting for another build of {label}"):
            if self._is_private(self.entries):
                require_private(self.entries, "Set SPECSERVE_CACHE to another folder")
            entry = self._lease(key) or self._fill(key, label, inputs, build)
            if self._remote:
                self._remote.store(key, entry.path, entry.files, self._is_private)
        return entry

    def _fill(self, key: str, label: str, inputs: Mapping[str, Any], build: Builds) -> Entry:
        home, folder = self.entries / key, self.path(key)
        shutil.rmtree(home, ignore_errors=True)  # A killed build may have left files.
        folder.mkdir(parents=True)
        try:
            fetched = self._remote.fetch(key, folder) if self._remote else None
            known = build(folder) if fetched is None else fetched
            files = record_files(folder, known if isinstance(known, dict) else None)
            times = {name: (folder / name).stat().st_mtime_ns for name in files}
            record = {"version": VERSION, "label": label, "inputs": inputs, "files": files, "times": times}
            write_json(home / "entry.json", record)  # This is written last, because it marks the entry as complete.
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        return Entry(key, folder, files, hit=fetched is not None)

    def find(self, inputs: Mapping[str, Any]) -> Entry | None:
        """Return the entry for `inputs` if there is one."""
        if not os.path.exists(self.path(key := self.key(inputs))):
            return None
        with waiting_lock(self._lock_path(key), "Waiting for the cache"):
            return self._lease(key)

    def log_path(self, inputs: Mapping[str, Any]) -> Path:
        return self._own(self.root / "logs") / f"{self.key(inputs)}.log"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system. If we are killed, pruning removes it."""
        key = secrets.token_hex(12)
        try:
            with ExitStack() as stack:
                with self.writing():  # The caller's block is left out, since a server may fill another disk there.
                    stack.enter_context(waiting_lock(self._lock_path(key), "Waiting for the cache"))
                    self.path(key).mkdir(parents=True)
                yield self.path(key)
        finally:
            self.remove(key, finished=False)
            self._lock_path(key).unlink(missing_ok=True)

    def summaries(self) -> list[EntrySummary]:
        """Describe every entry, least recently used first."""
        found = []
        for home in self.entries.glob("*"):
            if re.fullmatch("[0-9a-f]{24}", home.name):
                with suppress(FileNotFoundError):  # A build or another prune has just removed it.
                    found.append(_summary_of(home))
        return sorted(found, key=lambda entry: entry.last_used)

    def prune(self, used_before: float | None, max_bytes: float | None) -> list[EntrySummary]:
        """Remove unfinished entries, old ones, and enough others to fit in `max_bytes`. Return those removed."""
        entries, removed = self.summaries(), []
        total = sum(entry.size for entry in entries if entry.kind != _UNFINISHED)
        for entry in entries:
            finished = entry.kind != _UNFINISHED
            stale = used_before is not None and entry.last_used < used_before
            too_large = max_bytes is not None and total > max_bytes
            if (not finished or stale or too_large) and self.remove(entry.key, finished):
                removed.append(entry)
                total -= entry.size if finished else 0
        return removed

    def remove(self, key: str, finished: bool) -> bool:
        """Remove an entry, unless a build is using it, or it has been finished or restarted since the caller looked."""
        record = self.entries / key / "entry.json"
        try:
            with FileLock(self._lock_path(key), timeout=0):
                if bool(read_json(record)) != finished:
                    return False
                for lease in self._lock_path(key).parent.glob(f"{key}.*"):
                    with FileLock(lease, timeout=0):  # The lock is free only if its holder was killed.
                        pass
                    lease.unlink(missing_ok=True)
                record.unlink(missing_ok=True)
                shutil.rmtree(record.parent, ignore_errors=True)
                (self.root / "logs" / f"{key}.log").unlink(missing_ok=True)
        except Timeout:
            return False
        return True

    def digest(self, path: Path) -> str:
        """A file's SHA-256, remembered for as long as the file is untouched."""
        status = path.stat()
        stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        memo = self.entries / "digests" / f"{self.key({'path': str(path.resolve())})}.json"
        known = read_json(memo)
        if known.get("stamp") == stamp:
            return str(known["sha256"])
        digest = sha256_of(path)
        # A file changed within the clock's resolution could change again under the same stamp.
        if time.time_ns() - status.st_ctime_ns > 50_000_000:
            with suppress(DiskFull), self.writing():  # The memo only saves time.
                self._own(self.entries)
                write_json(memo, {"stamp": stamp, "sha256": digest})
        return digest

    def writing(self) -> AbstractContextManager[None]:
        """Name the cache in the error if the block runs out of space."""
        return writing_to(self.root, "SPECSERVE_CACHE")

    def _lease(self, key: str) -> Entry | None:
        """Keep an entry from being pruned, and return it if it is intact. The caller holds its lock."""
        if self._leases:
            lease = self._lock_path(f"{key}.{secrets.token_hex(6)}")
            self._leases.callback(lease.unlink, missing_ok=True)
            self._leases.enter_context(FileLock(lease))
        if (files := self._intact_files(self.entries / key)) is None:
            return None
        os.utime(self.entries / key / "entry.json")  # the time of last use
        return Entry(key, self.path(key), files, hit=True)

    def _lock_path(self, key: str) -> Path:
        (self._own(self.entries) / "locks").mkdir(exist_ok=True)
        return self.entries / "locks" / key

    def _own(self, folder: Path) -> Path:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        make_private(folder)
        if not os.access(folder, os.X_OK):
            raise ForeignCache(
                f"{folder} is another user's cache. Set SPECSERVE_CACHE to a folder of your own, "
                "and share engines with --remote-cache."
            )
        return folder

    def _is_private(self, copies: Path) -> bool:
        return any(private_path(copies) for private_path in self.sources)

    def _intact_files(self, home: Path) -> FileRecords | None:
        record = read_json(home / "entry.json")
        # Repositories hard-link these files, so an edit there would reach the cache.
        for name, expected in record.get("files", {}).items():
            path = home / "files" / name
            if not path.is_file() or path.stat().st_size != expected["size"]:
                return None
            if path.stat().st_mtime_ns != record["times"][name] and self.digest(path) != expected["sha256"]:
                return None
        return record.get("files")


def _summary_of(home: Path) -> EntrySummary:
    if record := read_json(home / "entry.json"):
        size = sum(file["size"] for file in record["files"].values())
        return EntrySummary(
            home.name, record["inputs"]["kind"], record["label"], size, (home / "entry.json").stat().st_mtime
        )
    size = sum(path.lstat().st_size for path in home.rglob("*") if not path.is_dir())
    return EntrySummary(home.name, _UNFINISHED, "in use, or left by a killed build", size, home.stat().st_mtime)


@contextmanager
def waiting_lock(path: Path, message: str) -> Iterator[None]:
    """Hold a lock that the system frees if this process dies, saying so if that means waiting."""
    lock = FileLock(path)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(timeout=0))
        except Timeout:
            say(message)
            stack.enter_context(lock.acquire())
        yield


def write_json(path: Path, data: object) -> None:
    """Write a file that readers see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as partial:
        partial.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(parse_json(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
