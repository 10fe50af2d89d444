"""The asyncio client. It mirrors `_sync.py` call for call."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..runtime.errors import DeadlineExceeded, Unavailable
from ..runtime.results import Chunk, Reply
from ._base import DEFAULT_TIMEOUT, DEFAULT_URL, READY_POLL_SECONDS, BaseClient, Deadline
from ._protocol import GenerateOptions, Prompt, decode_response, encode_request

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncClient(BaseClient):
    """Talks to one specserve server. It may be shared between the tasks of one event loop."""

    def __init__(self, url: str = DEFAULT_URL, model: str | None = None, *, timeout: float = DEFAULT_TIMEOUT):
        """`model` is needed only if the server holds several. `timeout` is seconds for a whole request."""
        super().__init__(url, model, timeout)
        self._channel: Any = None

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        request = encode_request(prompt, options, stream=False)
        chunks = self._call(request, self._deadline(options.get("timeout")))
        return Reply.from_chunks([chunk async for chunk in chunks])

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[Chunk, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it on the server."""
        request = encode_request(prompt, options, stream=True)
        return self._call(request, self._deadline(options.get("timeout")))

    async def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Return once the model can serve, or raise DeadlineExceeded."""
        deadline = self._deadline(timeout)
        reason: object = ""
        while deadline.remaining:
            try:
                with self._translated(deadline):
                    request = service_pb2.ModelReadyRequest(name=await self._model_name(deadline))
                    if (await self._stub.ModelReady(request, timeout=deadline.remaining)).ready:
                        return
                reason = f"Its model {self.model} is not loaded."
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            await asyncio.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    async def close(self) -> None:
        self._closed = True
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _stub(self) -> Any:
        # An asyncio channel belongs to the loop that made it, so it is made at first use.
        self._channel = grpc.aio.insecure_channel(self.url, self._channel_options)
        return service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def _call(self, request: Any, deadline: Deadline) -> AsyncGenerator[Chunk, None]:
        with self._translated(deadline):
            request.model_name = await self._model_name(deadline)
            call = self._stub.ModelStreamInfer(iter([request]), timeout=deadline.remaining)
            try:
                async for response in call:
                    chunk = decode_response(response)
                    yield chunk
                    if chunk.finish_reason:
                        return
            finally:
                call.cancel()
        raise self._cut_short()

    async def _model_name(self, deadline: Deadline) -> str:
        if self.model is None:
            request = service_pb2.RepositoryIndexRequest(ready=True)
            metadata = {}
            for model in (await self._stub.RepositoryIndex(request, timeout=deadline.remaining)).models:
                request = service_pb2.ModelMetadataRequest(name=model.name)
                metadata[model.name] = await self._stub.ModelMetadata(request, timeout=deadline.remaining)
            self.model = self._choose_model(metadata)
        return self.model
