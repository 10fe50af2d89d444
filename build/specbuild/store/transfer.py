"""Pushes a built folder to a store, and pulls it back exactly as it was built."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specserve.cli.progress import say
from specserve.launch.integrity import FileRecords, ReplacementGuard, sha256_of
from specserve.runtime.api.manifest import FILE_NAME, Manifest, RepositoryError

from ..errors import RecipeError
from .bucket import Bucket, DamageError, StoreError
from .cache import Cache
from .output import ModelIdentity, Output, gathering, link_or_copy, remove_parts, replacing, unlisted_files
from .pieces import FOLDER, checked_records, download, upload
from .privacy import private_path
from .references import Reference, UrlError

_LATEST = f"{FOLDER}/latest"  # holds the digest of the manifest that was pushed last
_MANIFEST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Published:
    reference: str  # pinned to the manifest's digest
    content: bytes  # the manifest, byte for byte
    moved: int = 0  # bytes of files that were sent or fetched
    private: bool = False  # whether only its owner may read the copy that was made

    @property
    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(self.content))

    @property
    def files(self) -> FileRecords:
        return dict(self.manifest["files"])


def push(folder: Path, url: str, overwrite: bool = False, force: bool = False) -> Published:
    reference = Reference.parse(url)
    if reference.digest:
        raise UrlError(f"{reference} names one earlier push, which cannot change. Push to {reference.place}.")
    content = _manifest_to_push(folder, force)
    digest = hashlib.sha256(content).hexdigest()
    pushed = Published(str(replace(reference, digest=digest)), content)
    bucket = Bucket(reference, writing=True)
    files = (folder / name for name in pushed.files)
    bucket.private = bool(bucket.folder and private_path(files, bucket.folder))

    def refuse_another_model() -> None:
        if not force and (model := ModelIdentity.of(pushed.manifest)):
            with suppress(DamageError, _NotPushed):
                old = ModelIdentity.of(_read(bucket, reference).manifest)
                model.refuse_replacing(old, reference.place, "Push to another URL")

    refuse_another_model()
    sent = upload(bucket, folder, pushed.files, overwrite)
    refuse_another_model()  # Another push may have finished meanwhile.
    bucket.write(_manifest_key(digest), content)
    bucket.write(_LATEST, digest.encode())
    return replace(pushed, moved=sent, private=bucket.private)


def published(url: str) -> Published:
    """The repository that a URL names now. Only its manifest is fetched."""
    reference = Reference.parse(url)
    with _with_repair_advice():
        return _read(Bucket(reference), reference)


def pull(url: str, folder: Path, force: bool = False) -> Published:
    reference = Reference.parse(url)
    bucket = Bucket(reference)
    with _with_repair_advice():
        found = _read(bucket, reference)
        out = Output(folder, ModelIdentity.of(found.manifest), force, _is_private(found, bucket, folder))
        with gathering(out, found.files):
            previous = ReplacementGuard(folder)  # Its files are reused, and a build may replace them meanwhile.
            copies, fetched = download(bucket, found.files, folder, out.private)
            with replacing(out) as staging, previous.checked():
                staging.copy_of(found.content, copies)
    return replace(found, moved=fetched, private=out.private)


@contextmanager
def pulled(url: str, cache: Cache) -> Iterator[Path]:
    """Yield a copy in the cache, safe from pruning. For a pinned URL that is already cached, the store is not asked."""
    reference = Reference.parse(url)
    if not reference.digest:
        reference = Reference.parse(published(url).reference)

    def fetch(folder: Path) -> FileRecords:
        bucket = Bucket(reference)
        with _with_repair_advice():
            found = _read(bucket, reference)
            download_into(bucket, found.files, folder)
        (folder / FILE_NAME).write_bytes(found.content)
        return found.files

    say(f"Serving {reference}")
    with cache.leasing():
        yield cache.get_or_build(reference.place, {"kind": "repository", "manifest": reference.digest}, fetch).path


def download_into(bucket: Bucket, files: FileRecords, folder: Path) -> None:
    """Fill an empty folder."""
    for name, copy in download(bucket, files, folder)[0].items():
        link_or_copy(copy, folder / name)
    remove_parts(folder)


class _NotPushed(StoreError):
    pass


@contextmanager
def _with_repair_advice() -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamageError(f"{error} Nothing was replaced. Mend it with `specserve push DIR URL --overwrite`.") from None


def _is_private(found: Published, bucket: Bucket, copies: Path) -> bool:
    stored = [bucket.folder / _manifest_key(hashlib.sha256(found.content).hexdigest())] if bucket.folder else []
    return bool(found.manifest.get("private") or private_path(stored, copies))


def _manifest_key(digest: str) -> str:
    return f"{FOLDER}/manifests/{digest}.json"


def _read(bucket: Bucket, reference: Reference) -> Published:
    digest = reference.digest or bytes(bucket.read(_LATEST, 64) or b"").decode("ascii", "replace")
    if not digest:
        raise _NotPushed(f"No push to {reference} has finished. Check the URL, or run `specserve push` again.")
    content = bucket.read(_manifest_key(digest), _MANIFEST_BYTES) if digest.isalnum() else None
    if content is None and reference.digest:
        raise _NotPushed(f"{reference.place} has no manifest {digest}. Use a reference that `push` printed for it.")
    if content is None or hashlib.sha256(content).hexdigest() != digest:
        raise DamageError(f"The manifest in {reference.place} is damaged: its SHA-256 is not the one that was pushed.")
    source = f"The manifest in {reference.place}"
    _checked_files(Manifest.parse(bytes(content), reference.place), source)
    return Published(str(replace(reference, digest=digest)), bytes(content))


def _checked_files(manifest: Manifest, source: str) -> FileRecords:
    if not manifest.files or any(name.partition("/")[0] == FILE_NAME for name in manifest.files):
        raise DamageError(f"{source} lists no files, or lists itself.")
    return checked_records(manifest.files, source)


def _manifest_to_push(folder: Path, force: bool) -> bytes:
    """The folder's manifest, with new digests for any config.pbtxt that was tuned by hand."""
    files = _checked_files(Manifest.read(folder), str(folder / FILE_NAME))
    tuned = {}
    for name, record in files.items():
        path = folder / name
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise RepositoryError(f"{path} is missing, or is a link that leaves the folder. Build it again.")
        if name.endswith(".pbtxt") and (digest := sha256_of(path)) != record["sha256"]:
            say(f"Note: {path} was edited after the build, and is pushed as it is now.")
            tuned[name] = {"size": path.stat().st_size, "sha256": digest}
    for path in unlisted_files(folder):
        # Triton reads no file at the top of a repository, but anything in a folder may change what it serves.
        if not force and (path.is_dir() or path.parent != folder):
            raise RecipeError(
                f"{path} is not part of the build, so a pulled copy would lack it and might serve differently. "
                "Move it away, or pass --force to push the build without it."
            )
        say(f"Note: {path} is not part of the build, so it is not pushed.")
    content = (folder / FILE_NAME).read_bytes()
    return (json.dumps(json.loads(content) | {"files": files | tuned}, indent=2) + "\n").encode() if tuned else content
