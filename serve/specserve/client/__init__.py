"""The gRPC client, blocking and async. Of the rest of specserve, it imports only what `runtime/api` holds."""

from ._async import AsyncClient
from ._channel import Tls
from ._protocol import GenerateOptions, Prompt, check_request, encode_choices, task_request
from ._replicas import Replica, Replicas
from ._retries import Deadline
from ._sync import BlockingClient, Client

__all__ = [
    "AsyncClient",
    "BlockingClient",
    "Client",
    "Deadline",
    "GenerateOptions",
    "Prompt",
    "Replica",
    "Replicas",
    "Tls",
    "check_request",
    "encode_choices",
    "task_request",
]
