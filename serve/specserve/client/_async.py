"""The asyncio client. It mirrors the blocking one call for call."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from tritonclient.grpc import service_pb2

from ..runtime.api.errors import DeadlineExceeded, Unavailable
from ..runtime.api.large_work import by_size, rough_size
from ..runtime.api.results import Chunk, ModelInfo, Reply
from ._attempts import Attempts, Deadline
from ._base import READY_POLL_SECONDS, BaseClient, cut_short, lacks_start_up_facts, model_info, with_start_up_facts
from ._many import in_tasks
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

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Decoded = TypeVar("Decoded")


class AsyncClient(BaseClient):
    """Talks to a specserve server, or to several replicas of one. The tasks of one event loop may share it."""

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        request = await by_size(rough_size(prompt, options), lambda: encode_request(prompt, options, stream=False))
        return Reply.from_chunks([chunk async for chunk in self._call(request, self._attempts(options.get("timeout")))])

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[Chunk, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it on the server."""
        return self._call(encode_request(prompt, options, stream=True), self._attempts(options.get("timeout")))

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        return_exceptions: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """Return a Reply for each prompt, in order. With `return_exceptions`, a failed one's error takes its place."""
        return await in_tasks(lambda prompt: self.generate(prompt, **options), prompts, concurrency, return_exceptions)

    async def tokenize(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[int]:
        """The tokens that the model would be given for this prompt and these options."""
        return (await self._run_task("tokenize", prompt, options)).token_ids

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        options: GenerateOptions = {"input_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return (await self._run_task("detokenize", "", options)).text

    async def describe(self) -> ModelInfo:
        """The model's name, backend and limits."""
        attempts = self._attempts(None)
        while True:
            await self._prepare(attempts)
            with attempts.next_replica() as replica:
                request = service_pb2.ModelConfigRequest(name=await self._model_name(replica, attempts))
                info = model_info((await replica.stub.ModelConfig(request, **self._within(attempts))).config)
                break
        if lacks_start_up_facts(info):
            return with_start_up_facts(
                info, [each async for each in self._call(describe_request(), self._attempts(None))]
            )
        return info

    async def check_health(self, timeout: float = 30.0) -> None:
        """Raise unless the server is making tokens. The check skips a full queue, and is not retried."""
        async for _ in self._call(health_request(), self._attempts(timeout, retries=0)):
            pass

    async def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Return once the model can serve, or raise DeadlineExceeded."""
        deadline = Deadline(timeout)
        reason: object = ""
        while remaining := deadline.remaining:
            attempts = self._attempts(remaining, retries=0)
            try:
                while True:
                    await self._prepare(attempts)
                    with attempts.next_replica() as replica:
                        request = service_pb2.ModelReadyRequest(name=await self._model_name(replica, attempts))
                        if (await replica.stub.ModelReady(request, **self._within(attempts))).ready:
                            return
                        raise Unavailable(f"Its model {self.model} is not loaded.")
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            await asyncio.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    async def close(self) -> None:
        for channel in self._replicas.close():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_task(self, task: str, prompt: Prompt, options: GenerateOptions) -> Chunk:
        request = await by_size(rough_size(prompt, options), lambda: task_request(task, prompt, options))
        return [chunk async for chunk in self._call(request, self._attempts(options.get("timeout")))][-1]

    def _call(self, request: Any, attempts: Attempts) -> AsyncGenerator[Chunk, None]:
        return self._decoded(request, attempts, decode_response)

    async def _decoded(
        self, request: Any, attempts: Attempts, decode: Callable[[Any], Decoded], choices: int = 1
    ) -> AsyncGenerator[Decoded, None]:
        while True:
            await self._prepare(attempts)
            with attempts.next_replica() as replica:
                request.model_name = await self._model_name(replica, attempts)
                call = replica.infer(request, **self._within(attempts))
                try:
                    responses, unfinished = aiter(call), choices
                    async for response in responses:
                        if is_last(response):
                            unfinished = 0 if response.error_message else unfinished - 1
                        if not unfinished:
                            with suppress(grpc.RpcError):
                                await anext(responses, None)
                        chunk = await by_size(response.ByteSize(), partial(decode, response))
                        attempts.started = True
                        yield chunk
                        if not unfinished:
                            return
                finally:
                    call.cancel()
                raise cut_short(replica)

    async def _prepare(self, attempts: Attempts) -> None:
        for pause in attempts.pauses():
            await asyncio.sleep(pause)
        for channel in self._replicas.spent_channels():
            await channel.close()

    async def _model_name(self, replica: Replica, attempts: Attempts) -> str:
        """Connect to the replica if need be, and ask it if the name is not yet known."""
        self._connect(replica)
        if self.model is None:
            self.model = self._choose_model(replica, await self._ready_models(replica, attempts))
        return self.model

    def _connect(self, replica: Replica) -> None:
        if replica.stub is None:  # an asyncio channel belongs to the loop that made it
            replica.open(grpc.aio, self._tls)

    async def _ready_models(self, replica: Replica, attempts: Attempts) -> dict[str, Any]:
        """The metadata of each, by name."""
        stub, metadata = replica.stub, {}
        index = await stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True), **self._within(attempts))
        for model in index.models:
            request = service_pb2.ModelMetadataRequest(name=model.name)
            metadata[model.name] = await stub.ModelMetadata(request, **self._within(attempts))
        return metadata
