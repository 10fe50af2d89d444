"""Speculative decoding in production. This package is the client, the launcher and the runtime."""

from typing import TYPE_CHECKING

from .runtime.api.errors import (
    AccessDenied,
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    ServerError,
    SpecserveError,
    Unavailable,
    UnsupportedOption,
)
from .runtime.api.results import Chunk, DraftNode, ModelInfo, Reply, Round, Speculation, TokenLogprob, ToolCall, Usage

if TYPE_CHECKING:
    from .client import AsyncClient, Client, Tls

__version__ = "0.3.0"

__all__ = [
    "AccessDenied",
    "AsyncClient",
    "Chunk",
    "Client",
    "ContextLengthExceeded",
    "DeadlineExceeded",
    "DraftNode",
    "InvalidRequest",
    "ModelInfo",
    "Overloaded",
    "Reply",
    "Round",
    "ServerError",
    "SpecserveError",
    "Speculation",
    "Tls",
    "TokenLogprob",
    "ToolCall",
    "Unavailable",
    "UnsupportedOption",
    "Usage",
]


def __getattr__(name: str) -> object:
    if name in ("Client", "AsyncClient", "Tls"):  # They are loaded on first use, since they import gRPC and numpy.
        from . import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
