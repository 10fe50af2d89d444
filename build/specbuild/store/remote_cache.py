"""A build cache in an object store, which CI runners share. If the store fails, the build goes on without it."""

import hashlib
import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from specserve.cli.progress import say
from specserve.launch.integrity import FileRecords
from specserve.runtime.api.files import parse_json

from .bucket import Bucket, DamageError, StoreError
from .pieces import FOLDER, checked_records, upload
from .references import Reference, UrlError
from .transfer import download_into

_RECORD_BYTES = 16 * 2**20


class RemoteCache:
    """An entry's record is written after its files, so whichever runner writes it last, it names complete files."""

    def __init__(self, url: str) -> None:
        self._reference = Reference.parse(url)
        if self._reference.digest:
            raise UrlError(f"{self._reference} names one pushed repository. Give a URL without a digest.")
        self._readable = self._writable = True
        self._damaged: set[str] = set()

    def fetch(self, key: str, folder: Path) -> FileRecords | None:
        """Fill an empty folder with the entry, or leave it empty and return None."""
        try:
            if not self._readable or (record := self._bucket.read(_name(key), _RECORD_BYTES)) is None:
                return None
            files = _files_in(bytes(record), key)
            download_into(self._bucket, files, folder)
            return files
        except DamageError as error:
            say(f"Warning: {error} It will be built again.")
            self._damaged.add(key)
        except StoreError as error:
            say(f"Warning: going on without the remote cache. {error}")
            self._readable = self._writable = False
        shutil.rmtree(folder)
        folder.mkdir()
        return None

    def store(self, key: str, folder: Path, files: FileRecords, is_private: Callable[[Path], bool]) -> None:
        """Store the entry, unless the store has it. `is_private` says whether copies in a folder must be hidden."""
        if not self._writable:
            return
        try:
            self._bucket.private = bool(self._bucket.folder and is_private(self._bucket.folder))
            if key in self._damaged or self._bucket.size(_name(key)) is None:
                upload(self._bucket, folder, files, overwrite=key in self._damaged)
                self._bucket.write(_name(key), json.dumps({"files": files, "sha256": _checksum(key, files)}).encode())
                self._damaged.discard(key)
        except StoreError as error:  # A runner that may only read still gets its hits.
            say(f"Warning: nothing more will be added to the remote cache. {error}")
            self._writable = False

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(self._reference, writing=True)


def _name(key: str) -> str:
    return f"{FOLDER}/cache/{key}.json"


def _checksum(key: str, files: object) -> str:
    return hashlib.sha256(json.dumps([key, files], sort_keys=True).encode()).hexdigest()


def _files_in(content: bytes, key: str) -> FileRecords:
    source = f"The remote cache's entry {key}"
    try:
        record = parse_json(content)
        if record["sha256"] == _checksum(key, record["files"]):
            return checked_records(record["files"], source)
    except (ValueError, LookupError, TypeError):
        pass
    raise DamageError(f"{source} is damaged.")
