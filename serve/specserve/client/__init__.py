"""The gRPC client, blocking and async."""

from ._async import AsyncClient
from ._attempts import Deadline
from ._blocking import BlockingClient
from ._catalog import Catalog
from ._channel import Tls
from ._choices import stream_choices
from ._protocol import GenerateOptions, Prompt, check_request
from ._sync import Client

__all__ = [
    "AsyncClient",
    "BlockingClient",
    "Catalog",
    "Client",
    "Deadline",
    "GenerateOptions",
    "Prompt",
    "Tls",
    "check_request",
    "stream_choices",
]
