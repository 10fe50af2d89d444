"""The blocking client."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

import grpc
from tritonclient.grpc import service_pb2

from ..runtime.api.errors import DeadlineExceeded, SpecserveError, Unavailable
from ..runtime.api.results import Chunk, ModelInfo, Reply
from ..runtime.api.streams import BlockingStream, close_blocking_streams, is_final
from ..runtime.api.wire import DESCRIBE_ID
from ._base import READY_POLL_SECONDS, BaseClient, checked_prompts, cut_short, model_info, with_runtime_facts
from ._protocol import (
    GenerateOptions,
    Prompt,
    address_request,
    decode_response,
    encode_request,
    probe_request,
    task_request,
)
from ._replicas import Replica
from ._retries import Attempts, Deadline

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_OPENING = threading.Lock()


class BlockingClient(ABC):
    """The methods of every blocking client, whether its models are behind a server or in this process."""

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        return Reply.from_chunks(list(self._start(prompt, options, stream=False)))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk, None, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it."""
        return self._start(prompt, options, stream=True)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        return_exceptions: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """Return a Reply for each prompt, in order. With `return_exceptions`, a failed one's error takes its place."""

        def answer(prompt: Prompt) -> Reply | SpecserveError:
            try:
                return self.generate(prompt, **options)
            except SpecserveError as error:
                if return_exceptions:
                    return error
                raise

        listed, pool = checked_prompts(prompts, concurrency), ThreadPoolExecutor(concurrency)
        try:
            futures = [pool.submit(answer, prompt) for prompt in listed]
            for done in wait(futures, return_when=FIRST_EXCEPTION).done:
                done.result()
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def tokenize(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[int]:
        """The tokens that the model would be given for this prompt and these options."""
        return self._run_task("tokenize", prompt, options).token_ids

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        options: GenerateOptions = {"input_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return self._run_task("detokenize", "", options).text

    @abstractmethod
    def describe(self) -> ModelInfo:
        """The model's name, backend and limits."""

    @abstractmethod
    def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Return once the model can serve, or raise DeadlineExceeded."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_task(self, task: str, prompt: Prompt, options: GenerateOptions) -> Chunk:
        raise NotImplementedError(f"{type(self).__name__} cannot {task}.")

    @abstractmethod
    def _start(self, prompt: Prompt, options: GenerateOptions, stream: bool) -> Generator[Chunk, None, None]:
        """Check the request at once, and send it when the first chunk is asked for."""


class Client(BaseClient, BlockingClient):
    """Talks to a specserve server, or to several replicas of one. It may be shared between threads."""

    def describe(self) -> ModelInfo:
        attempts = self._attempts(None)
        while True:
            self._prepare(attempts)
            with attempts.next_replica() as replica:
                request = service_pb2.ModelConfigRequest(name=self._model_name(replica, attempts))
                info = model_info(replica.stub.ModelConfig(request, **self._call_options(attempts)).config)
                break
        if info.exact is None:
            return with_runtime_facts(info, *self._call(probe_request(self.timeout, DESCRIBE_ID), self._attempts(None)))
        return info

    def check_health(self, timeout: float = 30.0) -> None:
        """Raise unless the server is making tokens. The check skips a full queue, and is not retried."""
        attempts = self._attempts(timeout, retries=0)
        list(self._call(probe_request(attempts.deadline.remaining), attempts))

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
                        if replica.stub.ModelReady(request, **self._call_options(attempts)).ready:
                            return
                        raise Unavailable(f"Its model {self.model} is not loaded.")
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            time.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    def close(self) -> None:
        streams, channels = self._replicas.close()
        close_blocking_streams(streams)
        for channel in channels:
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
                stop = address_request(request, self._model_name(replica, attempts))
                method = self._stream_method(replica, attempts)
                with self._replicas.staying_open():
                    stream = BlockingStream(method, request, stop, attempts.deadline.remaining, replica.streams)
                try:
                    for response in stream:
                        chunk = decode_response(response)
                        attempts.started = True
                        yield chunk
                        if is_final(response):
                            return
                finally:
                    stream.leave()
                raise cut_short(replica)

    def _prepare(self, attempts: Attempts) -> None:
        """Wait until the next try is due, and close the channels that are no longer needed."""
        for pause in attempts.pauses():
            time.sleep(pause)
        for channel in self._replicas.spent_channels():
            channel.close()

    def _model_name(self, replica: Replica, attempts: Attempts) -> str:
        """Connect to the replica if need be, and ask it for the model's name if that is not known yet."""
        with _OPENING:
            if replica.stub is None:
                replica.open(grpc, self._tls)
        if self.model is None:
            stub, metadata = replica.stub, {}
            index = stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True), **self._call_options(attempts))
            for model in index.models:
                request = service_pb2.ModelMetadataRequest(name=model.name)
                metadata[model.name] = stub.ModelMetadata(request, **self._call_options(attempts))
            self.model = self._choose_model(replica, metadata)
        return self.model
