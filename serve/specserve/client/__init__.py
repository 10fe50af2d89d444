"""The gRPC client, blocking and async."""

from ._async import AsyncClient
from ._attempts import Deadline
from ._blocking import BlockingClient
from ._protocol import GenerateOptions, Prompt, check_request
from ._replicas import Tls
from ._sync import Client

__all__ = ["AsyncClient", "BlockingClient", "Client", "Deadline", "GenerateOptions", "Prompt", "Tls", "check_request"]
