"""Moves files to and from a store in pieces, which are named by the whole file's SHA-256.

New contents therefore never overwrite old ones, and a transfer that was cut short goes on from its last piece.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from specserve import SpecserveError
from specserve.cli.progress import track
from specserve.launch.integrity import FileRecords, file_stamp, hash_file, sha256_of
from specserve.runtime.api.manifest import OWN_PREFIX

from .bucket import Bucket, DamageError
from .output import PART
from .privacy import make_private

FOLDER = "v1"  # the version of everything that is written to a store
PIECE_BYTES = 8 * 2**20  # This is part of the stored format, so it cannot change.
_THREADS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def checked_records(files: Any, source: str) -> FileRecords:
    """Validate a list of files that came from a store. In particular, no path may lead out of the folder."""
    if not isinstance(files, dict):
        raise DamageError(f"{source} has no list of files.")
    for name, record in files.items():
        parts = name.split("/")
        if {"", ".", ".."} & set(parts) or re.search(r"[\\:]", name) or not name.isprintable():
            raise DamageError(f"{source} lists {name!r}, which is not a plain path inside the folder.")
        if name.startswith(OWN_PREFIX) or any(str(parent) in files for parent in PurePosixPath(name).parents):
            raise DamageError(f"{source} lists {name!r}, whose place is taken.")
        size, digest = (record.get("size"), record.get("sha256")) if isinstance(record, dict) else (None, None)
        if type(size) is not int or not 0 <= size < 2**42 or not re.fullmatch(r"[0-9a-f]{64}", str(digest)):
            raise DamageError(f"{source} lacks a size or a SHA-256 for {name!r}.")
    return files


def upload(bucket: Bucket, folder: Path, files: FileRecords, overwrite: bool = False) -> int:
    """Send the pieces that the store lacks, and return how many bytes that took."""

    def check(name: str) -> tuple[int, ...]:
        stamp = file_stamp((folder / name).stat())
        if not _matches(folder / name, files[name]):
            raise SpecserveError(
                f"{folder / name} is damaged or was edited: its SHA-256 is not the one that was built. "
                "Build it again with --force."
            )
        return stamp

    def send(piece: tuple[str, int]) -> int:
        name, start = piece
        size, key = min(PIECE_BYTES, files[name]["size"] - start), _key(files[name], start)
        if not overwrite and bucket.size(key) == size:
            return 0
        with (folder / name).open("rb") as file:
            file.seek(start)
            content = file.read(size)
            if file_stamp(os.fstat(file.fileno())) != stamps[name]:
                raise SpecserveError(f"{folder / name} changed while it was being sent. Try again.")
        bucket.write(key, content)
        return size

    # Files are checked first. A damaged one would be stored under the intact one's digest, and never sent again.
    stamps = dict(zip(files, _in_order(check, files), strict=True))
    pieces = [(name, start) for name in _distinct(files) for start in range(0, files[name]["size"], PIECE_BYTES)]
    with closing(_in_order(send, pieces)) as sent:
        return sum(next(sent) for _ in track(pieces, f"Sending to {bucket.place}"))


def download(bucket: Bucket, files: FileRecords, folder: Path, private: bool = False) -> tuple[dict[str, Path], int]:
    """Return where a checked copy of each file is, and how many bytes were fetched.

    A file that `folder` already holds is used as it is. The others are gathered beside its contents, as PART files.
    """
    intact = _in_order(lambda name: _matches(folder / name, files[name]), files)
    copies = {files[name]["sha256"]: folder / name for name, found in zip(files, intact, strict=True) if found}
    lacking = [name for name in _distinct(files) if files[name]["sha256"] not in copies]
    parts = {name: _Part(folder, files[name], private) for name in lacking}
    fetched = _fill(bucket, parts)
    # The damage may be in what an earlier attempt left, so such a file gets one more try from its start.
    again = {name: part.emptied() for name, part in parts.items() if part.resumed and not part.intact}
    fetched += _fill(bucket, again)
    for name, part in (parts | again).items():
        if not part.intact:
            part.path.unlink()
            raise DamageError(f"{name} in {bucket.place} is damaged: its SHA-256 is not the one that was built.")
        copies[part.record["sha256"]] = part.path
    return {name: copies[record["sha256"]] for name, record in files.items()}, fetched


class _Part:
    """A file that grows piece by piece, and is hashed as it grows."""

    def __init__(self, folder: Path, record: Mapping[str, Any], private: bool) -> None:
        self.path, self.record, self._private = folder / f"{PART}{record['sha256']}", record, private
        self.path.touch(0o600 if private else 0o666)
        if private:
            make_private(self.path)  # An earlier pull may have begun it.
        self.resumed = self.path.stat().st_size
        if self.resumed != record["size"]:
            self.resumed -= self.resumed % PIECE_BYTES
            os.truncate(self.path, self.resumed)
        self._digest = hash_file(self.path)

    @property
    def intact(self) -> bool:
        return bool(self._digest.hexdigest() == self.record["sha256"])

    def emptied(self) -> "_Part":
        self.path.unlink()
        return _Part(self.path.parent, self.record, self._private)

    def append(self, content: memoryview) -> None:
        with self.path.open("ab") as file:
            file.write(content)
        self._digest.update(content)


def _fill(bucket: Bucket, parts: Mapping[str, _Part]) -> int:
    def fetch(piece: tuple[str, int]) -> memoryview:
        name, start = piece
        record = parts[name].record
        content = bucket.read(_key(record, start), PIECE_BYTES)
        if content is None or len(content) != min(PIECE_BYTES, record["size"] - start):
            raise DamageError(f"{name} in {bucket.place} is damaged: a piece of it is missing or cut short.")
        return content

    pieces = [(n, start) for n, p in parts.items() for start in range(p.resumed, p.record["size"], PIECE_BYTES)]
    if not pieces:
        return 0
    with closing(_in_order(fetch, pieces)) as contents:
        for name, _ in track(pieces, f"Fetching from {bucket.place}"):
            parts[name].append(next(contents))
    return sum(part.record["size"] - part.resumed for part in parts.values())


def _in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Like Executor.map, but it runs only a few items ahead, which bounds the memory that results take."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _distinct(files: FileRecords) -> Iterator[str]:
    """One name for each distinct digest."""
    return iter({record["sha256"]: name for name, record in files.items()}.values())


def _key(record: Mapping[str, Any], start: int) -> str:
    return f"{FOLDER}/files/{record['sha256']}.{start // PIECE_BYTES}"


def _matches(path: Path, record: Mapping[str, Any]) -> bool:
    return path.is_file() and path.stat().st_size == record["size"] and sha256_of(path) == record["sha256"]
