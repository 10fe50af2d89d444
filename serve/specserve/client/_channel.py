"""The gRPC channel to one server."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from ..runtime.api.errors import InvalidRequest
from ._targets import Target

KEEPALIVE_SECONDS = 20  # the server allows pings twice as often

Pem = str | os.PathLike[str] | bytes  # a file, or its contents


@dataclass(frozen=True)
class Tls:
    """`ca` signs the server's certificate; by default gRPC's public roots do. `cert` and `key` are for mutual TLS."""

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = None
    server_name: str | None = None  # the name in the certificate, where the address is another

    def __repr__(self) -> str:
        return f"Tls(server_name={self.server_name!r}, ...)"

    def credentials(self) -> Any:
        if (self.cert is None) != (self.key is None):
            raise InvalidRequest("Mutual TLS needs both a certificate and its key. Give both, or neither.")
        return grpc.ssl_channel_credentials(_pem(self.ca), _pem(self.key), _pem(self.cert))


def _pem(source: Pem | None) -> bytes | None:
    if source is None or isinstance(source, bytes):
        return source
    try:
        data = Path(source).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Cannot read {str(source).splitlines()[0]}: {error.strerror}. Name a PEM file.") from None
    if b"-----BEGIN" not in data:
        raise InvalidRequest(f"{source} is not in PEM format. Convert it with openssl.")
    return data[data.index(b"-----BEGIN") :]


def open_channel(api: Any, target: Target, address: str | None, tls: Tls | None) -> Any:
    """`api` is `grpc` or `grpc.aio`. With an `address` behind the target's name, the server is still told the name."""
    options: list[tuple[str, object]] = [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        # gRPC's default backoff grows to two minutes, long after a restarted server is back.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
        # These two matter only for a name that is left to gRPC, such as localhost.
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.keepalive_time_ms", 1000 * KEEPALIVE_SECONDS),
        ("grpc.keepalive_timeout_ms", 1000 * KEEPALIVE_SECONDS),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if address or target.is_local:
        options.append(("grpc.enable_http_proxy", 0))
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))  # It becomes the authority too.
    elif address:
        options.append(("grpc.default_authority", target.url))
        if tls:
            options.append(("grpc.ssl_target_name_override", target.host))
    url = f"ipv{6 if '[' in address else 4}:{quote(address, safe='[]:')}" if address else target.url
    return api.secure_channel(url, tls.credentials(), options) if tls else api.insecure_channel(url, options)
