"""Speculative decoding in production. This package is the client, the launcher and the runtime."""

from typing import TYPE_CHECKING

from .runtime.errors import DeadlineExceeded, InvalidRequest, ServerError, SpecserveError, Unavailable
from .runtime.results import Chunk, Reply, Round, Speculation, Usage

if TYPE_CHECKING:
    from .client import AsyncClient, Client

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Chunk",
    "Client",
    "DeadlineExceeded",
    "InvalidRequest",
    "Reply",
    "Round",
    "ServerError",
    "SpecserveError",
    "Speculation",
    "Unavailable",
    "Usage",
]


def __getattr__(name: str) -> object:
    if name in ("Client", "AsyncClient"):  # these bring in gRPC and numpy
        from . import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
