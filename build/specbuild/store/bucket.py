"""One place in an object store: reads and writes objects, with errors that hold no credential."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, LocalStore, S3Store

from specserve import SpecserveError

from .privacy import READ_BY_ALL
from .references import Reference

_Store = S3Store | GCSStore | AzureStore | LocalStore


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
            self._store = _open_store(reference, writing)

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
        """The object's size, or None if it must be written: it is absent, or is private and should be public."""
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
    """Write a file that only its owner may read. obstore would give it the umask's mode."""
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
    """Remove what may hold a credential: a URL's user and query, and all of a response's body but its error code."""
    code = re.search(r"<Code>(\w+)</Code>", error)
    line = re.split(r"[\n<{]", error.strip(), maxsplit=1)[0]
    line = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", line).rstrip(" :.")
    return "".join(filter(str.isprintable, line)) + (f" ({code[1]})" if code else "")


def _open_store(reference: Reference, writing: bool) -> _Store:
    """Use the endpoint and the credentials that the cloud's own tools would use."""
    if reference.scheme == "file":
        return LocalStore(Path("/", reference.path), mkdir=writing)
    return {"s3": _s3, "gs": _gcs, "az": _azure}[reference.scheme](reference)


def _common(reference: Reference, endpoint: str | None, **client: Any) -> dict[str, Any]:
    # The default of 30 seconds for a whole request is too short for a piece of a file on a slow link.
    client |= {"timeout": timedelta(minutes=5), "allow_http": (endpoint or "").startswith("http://")}
    retries = {"max_retries": 6, "retry_timeout": timedelta(minutes=2)}
    return {"prefix": reference.path or None, "client_options": client, "retry_config": retries}


def _s3(reference: Reference) -> _Store:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))  # boto3 itself reads only AWS_DEFAULT_REGION
    if session.get_credentials() is None:
        raise LookupError("no AWS credentials were found")
    found = session.client("s3").meta
    authority = os.environ.get("AWS_CA_BUNDLE")
    trust = {"root_certificate": Path(authority).read_bytes()} if authority else {}
    return S3Store(
        reference.bucket,
        endpoint=found.endpoint_url,
        region=session.region_name or "us-east-1",
        # boto3 hands out temporary credentials until ten minutes before they end.
        credential_provider=Boto3CredentialProvider(session, ttl=timedelta(minutes=10)),
        **_common(reference, found.endpoint_url, **trust),
    )


def _gcs(reference: Reference) -> _Store:
    """Google's own client gives an emulator no credentials. Here it gets only those that the environment names."""
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    options = _common(reference, endpoint)
    config: Any = {"base_url": endpoint} if endpoint else {}
    if endpoint and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        config["skip_signature"] = True
        # obstore sends a token with each write all the same, and would search for one if it were given none.
        options["credential_provider"] = lambda: {"token": "", "expires_at": None}
    else:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])
        options["credential_provider"] = GoogleCredentialProvider(credentials)
    return GCSStore(reference.bucket, config=config, **options)


def _azure(reference: Reference) -> _Store:
    given = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    parts = {key.strip().lower(): value.strip() for key, _, value in (part.partition("=") for part in given.split(";"))}

    def setting(part: str, *variables: str) -> str | None:
        return parts.get(part) or next(filter(None, (os.environ.get(f"AZURE_STORAGE_{v}") for v in variables)), None)

    account = setting("accountname", "ACCOUNT", "ACCOUNT_NAME")
    endpoint = setting("blobendpoint", "SERVICE_ENDPOINT", "ENDPOINT")
    # A connection string's own credential wins over those of other variables.
    key = None if parts.get("sharedaccesssignature") else setting("accountkey", "KEY", "ACCOUNT_KEY")
    if not account and (key or not endpoint):  # Only a key signs with the account's name.
        raise LookupError("no storage account is named")
    if not endpoint and (suffix := parts.get("endpointsuffix")):
        endpoint = f"{parts.get('defaultendpointsprotocol', 'https').lower()}://{account}.blob.{suffix}"
    options = _common(reference, endpoint)
    if endpoint:
        options["endpoint"] = endpoint.rstrip("/")
    if key:
        options["account_key"] = key
    elif signature := setting("sharedaccesssignature", "SAS_TOKEN"):
        options["sas_key"] = signature
    else:
        from obstore.auth.azure import AzureCredentialProvider

        options["credential_provider"] = AzureCredentialProvider()
    return AzureStore(reference.bucket, account_name=account or "unnamed", **options)
