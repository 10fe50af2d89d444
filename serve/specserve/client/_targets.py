"""What a client's `url` lists: addresses, and names that stand for several."""

import ipaddress
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..runtime.api.errors import InvalidRequest, brief

DEFAULT_URL = "127.0.0.1:8001"

_HOST_AND_PORT = re.compile(r"(grpc://|dns:///|ipv[46]:(?=.*[.:]))?(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?")
_UNIX_SOCKET = re.compile(r"unix(?:-abstract)?:(?!\d+$).+")  # unix:8001 is a host and a port


@dataclass(frozen=True)
class Target:
    url: str
    host: str = ""  # A Unix socket has none.
    port: int = 0

    @property
    def is_local(self) -> bool:
        return self.host in ("", "localhost", "::1") or (_is_address(self.host) and self.host.startswith("127."))

    @property
    def needs_lookup(self) -> bool:
        """The addresses of localhost are all one server, and a name behind a proxy is the proxy's to look up."""
        return not (self.is_local or _is_address(self.host) or _is_proxied(self.host))


def read_targets(urls: str | Sequence[str]) -> list[Target]:
    listed = urls.split(",") if isinstance(urls, str) else urls if isinstance(urls, Collection) and urls else [urls]
    return [_read_target(url) for url in listed]


def _read_target(url: object) -> Target:
    text = url.strip() if isinstance(url, str) else ""
    if _UNIX_SOCKET.fullmatch(text):
        return Target(text)
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or not 0 < (port := int(match[3] or 8001)) < 2**16:
        raise InvalidRequest(f"The url is {brief(url)}, but must be the gRPC HOST:PORT, as in {DEFAULT_URL}.")
    return Target(f"{match[2]}:{port}", match[2].strip("[]"), port)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_proxied(name: str) -> bool:
    """This follows gRPC, which reads only these variables, and matches an exception by the end of the name."""
    exceptions = [each.strip().lower() for each in _first_set("no_grpc_proxy", "no_proxy").split(",")]
    is_exempt = name.lower().endswith(tuple(filter(None, exceptions)))
    return bool(_first_set("grpc_proxy", "https_proxy", "http_proxy")) and not is_exempt


def _first_set(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")
