"""The gRPC client, blocking and async."""

from ._async import AsyncClient
from ._protocol import GenerateOptions, Prompt
from ._sync import Client

__all__ = ["AsyncClient", "Client", "GenerateOptions", "Prompt"]
