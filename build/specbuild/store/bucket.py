"""One place in an object store: reads and writes objects, with errors that hold no credential."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specserve import SpecserveError
from specserve.references import Reference

from .credentials import open_store
from .privacy import READ_BY_ALL

_HINTS = {
    "s3": "Check the bucket, the credentials that the AWS CLI would use, AWS_REGION and AWS_ENDPOINT_URL.",
    "gs": "Check the bucket and Google's application default credentials.",
    "az": "Check the container, AZURE_STORAGE_ACCOUNT and the credentials that the Azure CLI would use.",
    "file": "Check the folder, its permissions and its free space.",
}


class StoreError(SpecserveError):
    """The store could not be reached, or it refused."""


class DamageError(SpecserveError):
    """What the store holds is not what was written there."""


class Bucket:
    def __init__(self, reference: Reference, writing: bool = False) -> None:
        self.place, self._scheme = reference.place, reference.scheme
        # A cloud's own policy says who may read a bucket. In a folder, that is up to the mode of each file.
        self.folder = Path("/", reference.path) if reference.scheme == "file" else None
        self.private = False  # whether to write files that only their owner may read
        with self._explained("open"):
            self._store = open_store(reference, writing)

    def read(self, name: str, limit: int) -> memoryview | None:
        """An object's bytes, or None if there is no such object."""
        with self._explained("read from"):
            try:
                found = self._store.get(name)
            except FileNotFoundError:
                return None
            if (size := found.meta["size"]) <= limit:
                return memoryview(found.bytes())
        raise DamageError(f"{self.place}/{name} is damaged: it has {size:,} bytes, and may have at most {limit:,}.")

    def size(self, name: str) -> int | None:
        """None if the object has yet to be written, or was written for fewer readers than it is to have."""
        with self._explained("read from"):
            try:
                if self.folder and not self.private:
                    path = self.folder / name
                    if path.parent.stat().st_mode & READ_BY_ALL and not path.stat().st_mode & READ_BY_ALL:
                        return None
                return self._store.head(name)["size"]
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        """Readers see the object whole or not at all."""
        with self._explained("write to"):
            if self.folder and self.private:
                _write_private(self.folder / name, content)
            else:
                self._store.put(name, content, use_multipart=False)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each cloud's credential library has exceptions of its own.
            # The cause is dropped, because --debug would print it whole.
            message = f"Cannot {action} {self.place}: {_without_secrets(str(error))}. {_HINTS[self._scheme]}"
            raise StoreError(message) from None


def _write_private(path: Path, content: bytes) -> None:
    """The store's library gives every file the umask's mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            if os.fstat(descriptor).st_mode & READ_BY_ALL:
                raise PermissionError("the model is private, and this file system keeps no permissions")
            file.write(content)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def _without_secrets(error: str) -> str:
    """A URL may carry a signature, and a refusal's body may quote the request's headers, so only its code is kept."""
    code = re.search(r"<Code>(\w+)</Code>", error)
    line = re.split(r"[\n<{]", error.strip(), maxsplit=1)[0]
    line = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", line).rstrip(" :.")
    return "".join(filter(str.isprintable, line)) + (f" ({code[1]})" if code else "")
