"""The URL of a place in an object store, which may pin one pushed repository by its manifest's digest."""

import re
from dataclasses import dataclass

from specserve.runtime.api.errors import SpecserveError

_FORMS = "s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///FOLDER"
_PIN = "@sha256:"


class UrlError(SpecserveError):
    exit_status = 2


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


@dataclass(frozen=True)
class Reference:
    scheme: str
    bucket: str  # empty for a folder
    path: str  # It is kept as typed, since the stores' own tools do not decode percent signs either.
    digest: str | None = None

    @property
    def place(self) -> str:
        """The URL without its digest."""
        return f"{self.scheme}://{self.bucket}/{self.path}".removesuffix("/")

    def __str__(self) -> str:
        return f"{self.place}{_PIN}{self.digest}" if self.digest else self.place

    @classmethod
    def parse(cls, url: str) -> "Reference":
        place, pinned, digest = url.partition(_PIN)
        scheme, _, rest = place.partition("://")
        bucket, _, path = rest.partition("/")
        # A secret key may hold slashes, so its @ may come after the first one. The error must not quote the URL.
        if "?" in url or "@" in bucket or (":" in bucket and "@" in rest):
            raise UrlError(
                "The URL has a user name or a query, which may hold a credential. "
                f"Write it as {_FORMS}, and leave credentials where that store's own tools find them."
            )
        scheme, path = scheme.lower(), path.strip("/")
        named = {"file": "", **dict.fromkeys(("s3", "gs", "az"), r"[A-Za-z0-9][\w.-]*")}.get(scheme)
        if not is_url(place) or named is None or not re.fullmatch(named, bucket) or not (bucket or path):
            raise UrlError(f"{url!r} is not the URL of a store. Write it as {_FORMS}.")
        if not path.isprintable() or (path and {"", ".", ".."} & set(path.split("/"))):
            raise UrlError(f"{url!r} has an empty part, a dot part or a control character. Write its path in full.")
        if pinned and not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise UrlError(f"{url!r} does not end in 64 hex digits. Copy the whole reference that `push` printed.")
        return cls(scheme, bucket, path, digest or None)
