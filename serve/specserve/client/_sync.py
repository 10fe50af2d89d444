"""The blocking client."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..runtime.errors import DeadlineExceeded, Unavailable
from ..runtime.results import Chunk, Reply
from ._base import DEFAULT_TIMEOUT, DEFAULT_URL, READY_POLL_SECONDS, BaseClient, Deadline
from ._protocol import GenerateOptions, Prompt, decode_response, encode_request

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client(BaseClient):
    """Talks to one specserve server. It may be shared between threads."""

    def __init__(self, url: str = DEFAULT_URL, model: str | None = None, *, timeout: float = DEFAULT_TIMEOUT):
        """`model` is needed only if the server holds several. `timeout` is seconds for a whole request."""
        super().__init__(url, model, timeout)
        self._channel = grpc.insecure_channel(self.url, self._channel_options)
        # tritonclient's own wrapper allows one stream at a time; its generated stub does not mind.
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        request = encode_request(prompt, options, stream=False)
        return Reply.from_chunks(list(self._call(request, self._deadline(options.get("timeout")))))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk, None, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it on the server."""
        request = encode_request(prompt, options, stream=True)
        return self._call(request, self._deadline(options.get("timeout")))

    def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Return once the model can serve, or raise DeadlineExceeded."""
        deadline = self._deadline(timeout)
        reason: object = ""
        while deadline.remaining:
            try:
                with self._translated(deadline):
                    request = service_pb2.ModelReadyRequest(name=self._model_name(deadline))
                    if self._stub.ModelReady(request, timeout=deadline.remaining).ready:
                        return
                reason = f"Its model {self.model} is not loaded."
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            time.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, request: Any, deadline: Deadline) -> Generator[Chunk, None, None]:
        with self._translated(deadline):
            request.model_name = self._model_name(deadline)
            call = self._stub.ModelStreamInfer(iter([request]), timeout=deadline.remaining)
            try:
                for response in call:
                    chunk = decode_response(response)
                    yield chunk
                    if chunk.finish_reason:
                        return
            finally:
                call.cancel()
        raise self._cut_short()

    def _model_name(self, deadline: Deadline) -> str:
        if self.model is None:
            request = service_pb2.RepositoryIndexRequest(ready=True)
            metadata = {}
            for model in self._stub.RepositoryIndex(request, timeout=deadline.remaining).models:
                request = service_pb2.ModelMetadataRequest(name=model.name)
                metadata[model.name] = self._stub.ModelMetadata(request, timeout=deadline.remaining)
            self.model = self._choose_model(metadata)
        return self.model
