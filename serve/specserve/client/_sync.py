"""The blocking gRPC client."""

import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from ..runtime.api.errors import DeadlineExceeded, Unavailable
from ..runtime.api.results import Chunk, ModelInfo
from ._attempts import Attempts, Deadline
from ._base import READY_POLL_SECONDS, BaseClient, cut_short, lacks_start_up_facts, model_info, with_start_up_facts
from ._blocking import BlockingClient
from ._protocol import (
    GenerateOptions,
    Prompt,
    decode_response,
    describe_request,
    encode_request,
    health_request,
    is_last,
    task_request,
)
from ._replicas import Replica

_OPENING = threading.Lock()


class Client(BaseClient, BlockingClient):
    """Talks to a specserve server, or to several replicas of one. It may be shared between threads."""

    def describe(self) -> ModelInfo:
        attempts = self._attempts(None)
        while True:
            self._prepare(attempts)
            with attempts.next_replica() as replica:
                request = service_pb2.ModelConfigRequest(name=self._model_name(replica, attempts))
                info = model_info(replica.stub.ModelConfig(request, **self._within(attempts)).config)
                break
        if lacks_start_up_facts(info):
            return with_start_up_facts(info, list(self._call(describe_request(), self._attempts(None))))
        return info

    def check_health(self, timeout: float = 30.0) -> None:
        """Raise unless the server is making tokens. The check skips a full queue, and is not retried."""
        list(self._call(health_request(), self._attempts(timeout, retries=0)))

    def wait_until_ready(self, timeout: float = 60.0) -> None:
        deadline = Deadline(timeout)
        reason: object = ""
        while remaining := deadline.remaining:
            attempts = self._attempts(remaining, retries=0)
            try:
                while True:
                    self._prepare(attempts)
                    with attempts.next_replica() as replica:
                        request = service_pb2.ModelReadyRequest(name=self._model_name(replica, attempts))
                        if replica.stub.ModelReady(request, **self._within(attempts)).ready:
                            return
                        raise Unavailable(f"Its model {self.model} is not loaded.")
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            time.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    def close(self) -> None:
        for channel in self._replicas.close():
            channel.close()

    def _start(self, prompt: Prompt, options: GenerateOptions, stream: bool) -> Generator[Chunk, None, None]:
        return self._call(encode_request(prompt, options, stream), self._attempts(options.get("timeout")))

    def _run_task(self, task: str, prompt: Prompt, options: GenerateOptions) -> Chunk:
        (chunk,) = self._call(task_request(task, prompt, options), self._attempts(options.get("timeout")))
        return chunk

    def _call(self, request: Any, attempts: Attempts) -> Generator[Chunk, None, None]:
        while True:
            self._prepare(attempts)
            with attempts.next_replica() as replica:
                request.model_name = self._model_name(replica, attempts)
                call = replica.infer(request, **self._within(attempts))
                try:
                    for response in call:
                        if is_last(response):
                            with suppress(grpc.RpcError):
                                next(call, None)
                            yield decode_response(response)
                            return
                        chunk = decode_response(response)
                        attempts.started = True
                        yield chunk
                finally:
                    call.cancel()
                raise cut_short(replica)

    def _prepare(self, attempts: Attempts) -> None:
        for pause in attempts.pauses():
            time.sleep(pause)
        for channel in self._replicas.spent_channels():
            channel.close()

    def _model_name(self, replica: Replica, attempts: Attempts) -> str:
        """Connect to the replica if need be, and ask it if the name is not yet known."""
        with _OPENING:
            if replica.stub is None:
                replica.open(grpc, self._tls)
        if self.model is None:
            stub, metadata = replica.stub, {}
            index = stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True), **self._within(attempts))
            for model in index.models:
                request = service_pb2.ModelMetadataRequest(name=model.name)
                metadata[model.name] = stub.ModelMetadata(request, **self._within(attempts))
            self.model = self._choose_model(replica, metadata)
        return self.model
