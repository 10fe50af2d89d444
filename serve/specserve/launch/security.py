"""Who may call the server, as Triton's own flags."""

import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from ..access import HTTP_HEADER
from .endpoints import LaunchError

_FOR_CLIENTS = "inference,metadata,model-config,model-repository,statistics"
_FOR_NOBODY = "logging,trace,shared-memory"


@dataclass(frozen=True)
class Security:
    secret: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None

    def check(self) -> None:
        """Given a file that it cannot use, Triton says only that it failed to listen."""
        if bool(self.cert) != bool(self.key) or (self.client_ca and not self.cert):
            raise LaunchError("TLS needs both --tls-cert and --tls-key, and --tls-client-ca needs TLS.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise LaunchError(
                f"{self.cert} and {self.key} are not a PEM certificate and its key, without a passphrase ({error})."
            ) from error
        try:
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise LaunchError(f"{self.client_ca} holds no PEM certificate ({error}).") from error

    def flags(self) -> list[str]:
        # Triton cannot turn these routes off, so they get a secret that nobody knows.
        rules = [f"{_FOR_NOBODY}:specserve-closed={secrets.token_hex(16)}"]
        rules += [f"{_FOR_CLIENTS}:{HTTP_HEADER}={self.secret}"] if self.secret else []
        flags = ["--model-control-mode=none"]
        flags += [f"--{flag}={rule}" for rule in rules for flag in ("grpc-restricted-protocol", "http-restricted-api")]
        files = {"server-cert": self.cert, "server-key": self.key, "root-cert": self.client_ca}
        flags += [f"--grpc-{name}={path.absolute()}" for name, path in files.items() if path]
        if self.cert:
            flags.append("--grpc-use-ssl-mutual=true" if self.client_ca else "--grpc-use-ssl=true")
        return flags

    def warnings(self, open_protocols: list[str]) -> list[str]:
        """`open_protocols` are those that listen beyond loopback."""
        found = []
        if "grpc" in open_protocols and not (self.secret or self.cert):
            found.append(
                "The server listens beyond loopback with neither TLS nor a secret, "
                "so anyone who can reach it can use it. "
                "Set SPECSERVE_SECRET, and pass --tls-cert and --tls-key."
            )
        elif "grpc" in open_protocols and not (self.secret or self.client_ca):
            found.append("TLS alone admits every caller. Set SPECSERVE_SECRET, or pass --tls-client-ca.")
        if "http" in open_protocols and (self.cert or not (self.secret or found)):
            found.append(
                "HTTP listens beyond loopback, in plain text" + ("." if self.secret else " and with no secret.")
            )
        return found
