"""The shared secret, which the server requires and its clients send, and how the server calls itself."""

import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from .errors import InvalidRequest

SECRET_VARIABLE = "SPECSERVE_SECRET"
ANONYMOUS_VARIABLE = "SPECSERVE_ALLOW_ANONYMOUS"
ANONYMOUS_ADVICE = f"To serve everyone, pass --allow-anonymous or set {ANONYMOUS_VARIABLE}=1."
HTTP_HEADER = "specserve-secret"
GRPC_HEADER = f"triton-grpc-protocol-{HTTP_HEADER}"
_OWN_PORT_VARIABLE = "SPECSERVE_OWN_PORT"


@dataclass(frozen=True, repr=False)
class OwnPort:
    """Triton's gRPC port, with all that `serve` and the public model need to call it."""

    url: str
    secret: str | None = None
    server_name: str | None = None  # The port has TLS if this is set.
    pems: tuple[str | None, ...] = ()  # the server's certificate, and then a client's key and certificate

    @classmethod
    def from_environment(cls) -> "OwnPort | None":
        return cls(**json.loads(text)) if (text := os.environ.get(_OWN_PORT_VARIABLE)) else None

    def to_environment(self) -> dict[str, str]:
        return {_OWN_PORT_VARIABLE: json.dumps(asdict(self))}

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return grpc_metadata(self.secret)

    def channel(self, grpc: Any, api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if not self.server_name:
            return api.insecure_channel(self.url, options)
        credentials = grpc.ssl_channel_credentials(*(pem and pem.encode("latin-1") for pem in self.pems))
        options.append(("grpc.ssl_target_name_override", self.server_name))
        return api.secure_channel(self.url, credentials, options)


def grpc_metadata(secret: str | None) -> tuple[tuple[str, str], ...]:
    return ((GRPC_HEADER, checked_secret(secret)),) if secret else ()


def checked_secret(secret: str, source: str = "The secret") -> str:
    """Check that the secret can travel in a header. The error never shows it."""
    if not re.fullmatch(r"[!-~]{1,512}", secret.strip()):
        raise InvalidRequest(
            f"{source} must be 1 to 512 printable ASCII characters, without spaces. "
            "Make one with `openssl rand -hex 32`."
        )
    return secret.strip()
