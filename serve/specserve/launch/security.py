"""Who may call the server, as Triton's own flags."""

import secrets
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..access import ANONYMOUS_ADVICE, HTTP_HEADER, SECRET_VARIABLE
from .endpoints import HTTP_PORT, LOOPBACK, Endpoints, LaunchError

RULE_FLAGS = ("--grpc-restricted-protocol", "--http-restricted-api")  # Their values hold secrets.

_FOR_CLIENTS = "inference,metadata,model-config,model-repository,statistics"
_FOR_NOBODY = "logging,trace,shared-memory"


@dataclass(frozen=True)
class Security:
    secret: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    allow_anonymous: bool = False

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
        flags += [f"{flag}={rule}" for rule in rules for flag in RULE_FLAGS]
        files = {"server-cert": self.cert, "server-key": self.key, "root-cert": self.client_ca}
        flags += [f"--grpc-{name}={path.absolute()}" for name, path in files.items() if path]
        if self.cert:
            flags.append("--grpc-use-ssl-mutual=true" if self.client_ca else "--grpc-use-ssl=true")
        return flags

    def applied_to(self, endpoints: Endpoints) -> Endpoints:
        """Settle the addresses that were not given, and refuse any at which strangers could use the model."""
        # One upload to the HTTP port can crash Triton before it looks at the secret, and mutual TLS is not asked there.
        if endpoints.http_port is None and (endpoints.http_host or not (self.secret or self.client_ca)):
            endpoints = replace(endpoints, http_port=HTTP_PORT)
        if self.cert:  # The metrics have no TLS.
            endpoints = replace(endpoints, metrics_host=endpoints.metrics_host or LOOPBACK)
        if self.secret or self.allow_anonymous:
            return endpoints
        if not self.client_ca and endpoints.is_beyond_loopback("grpc"):
            raise LaunchError(
                f"On {endpoints.host}, anyone who can reach this machine could use the model. Set {SECRET_VARIABLE} "
                f"or pass --secret-file, or use mutual TLS with --tls-client-ca. {ANONYMOUS_ADVICE}"
            )
        if endpoints.is_beyond_loopback("http"):
            raise LaunchError(
                f"With HTTP on {endpoints.http_host}, anyone who can reach this machine could use the model, since "
                f"that port has no TLS. Set {SECRET_VARIABLE} or pass --secret-file. {ANONYMOUS_ADVICE}"
            )
        return endpoints
