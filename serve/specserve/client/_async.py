"""The asyncio client. It mirrors the blocking one call for call."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from tritonclient.grpc import service_pb2

from ..runtime.api.errors import DeadlineExceeded, SpecserveError, Unavailable
from ..runtime.api.results import Chunk, ModelInfo, Reply
from ..runtime.api.streams import CLOSE_SECONDS, AsyncStream, close_async_streams, is_final
from ..runtime.api.tasks import LARGE_BYTES, offload, run_together
from ..runtime.api.wire import DESCRIBE_ID
from ._base import (
    READY_POLL_SECONDS,
    BaseClient,
    checked_prompts,
    cut_short,
    model_info,
    public_models,
    with_runtime_facts,
)
from ._protocol import (
    GenerateOptions,
    Prompt,
    address_request,
    decode_choice,
    decode_response,
    encode_request,
    probe_request,
    stop_request,
    task_request,
)
from ._replicas import Replica, Replicas
from ._retries import Attempts, Deadline

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Decoded = TypeVar("Decoded")
_STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"


class AsyncClient(BaseClient):
    """Talks to a specserve server, or to several replicas of one. The tasks of one event loop may share it."""

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return a whole answer. A str is raw text; a list of messages goes through the chat template."""
        return Reply.from_chunks([chunk async for chunk in self._start(prompt, options, stream=False)])

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[Chunk, None]:
        """Yield the answer as it is made. Closing or dropping the iterator cancels it on the server."""
        return self._start(prompt, options, stream=True)

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        return_exceptions: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Any]:
        """Return a Reply for each prompt, in order. With `return_exceptions`, a failed one's error takes its place."""
        results: list[Any] = checked_prompts(prompts, concurrency)
        waiting = iter(range(len(results)))

        async def work() -> None:
            for index in waiting:
                try:
                    results[index] = await self.generate(results[index], **options)
                except SpecserveError as error:
                    if not return_exceptions:
                        raise
                    results[index] = error

        if results:
            await run_together(*(work() for _ in results[:concurrency]))
        return results

    async def tokenize(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[int]:
        """The tokens that the model would be given for this prompt and these options."""
        return (await self.send(task_request("tokenize", prompt, options), options.get("timeout"))).token_ids

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        options: GenerateOptions = {"input_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return (await self.send(task_request("detokenize", "", options))).text

    async def describe(self) -> ModelInfo:
        """The model's name, backend and limits."""
        attempts = self._attempts(None)
        while True:
            await self._prepare(attempts)
            with attempts.next_replica() as replica:
                info = await self._model_info(replica, await self._model_name(replica, attempts), attempts)
                break
        if info.exact is None:
            return with_runtime_facts(info, await self.send(probe_request(self.timeout, DESCRIBE_ID)))
        return info

    async def check_health(self, timeout: float = 30.0) -> None:
        """Raise unless the server is making tokens. The check skips a full queue, and is not retried."""
        attempts = self._attempts(timeout, retries=0)
        async for _ in self._decoded(probe_request(attempts.deadline.remaining), attempts, decode_response):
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
                        if (await replica.stub.ModelReady(request, **self._call_options(attempts))).ready:
                            return
                        raise Unavailable(f"Its model {self.model} is not loaded.")
            except Unavailable as error:
                reason = error
            except DeadlineExceeded:
                break
            await asyncio.sleep(READY_POLL_SECONDS)
        raise self._never_ready(deadline, reason)

    async def close(self) -> None:
        streams, channels = self._replicas.close()
        await close_async_streams(streams)
        for channel in channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # The gateway is built on the next methods. They are not for other programs, and may change in any release.

    async def send(self, request: Any, timeout: float | None = None) -> Chunk:
        """Send an encoded request that has one response."""
        return [chunk async for chunk in self._decoded(request, self._attempts(timeout), decode_response)][-1]

    async def send_choices(
        self, request: Any, num_choices: int, stream: bool
    ) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Send what `encode_choices` made, and yield each chunk with the number of its choice."""
        attempts, finished = self._attempts(None), set[int]()
        decode = partial(decode_choice, num_choices=num_choices)
        async with aclosing(self._decoded(request, attempts, decode)) as chunks:
            async for index, chunk in chunks:
                if index not in finished:
                    yield index, chunk
                if not stream:  # Each choice comes whole, so another replica can still take over the rest.
                    finished.add(index)
                    attempts.started = False

    async def current_replicas(self, urgent: bool) -> Replicas:
        """Look up the names that are due, and close the channels of addresses that have gone."""
        deadline = self._attempts(None).deadline
        for pause in self._replicas.lookup_pauses(urgent):
            if not deadline.remaining:
                break
            await asyncio.sleep(pause)
        await self._close_spent_channels()
        return self._replicas

    async def models_of(self, replica: Replica, timeout: float) -> list[ModelInfo]:
        """Ask one replica what it serves, without retries."""
        attempts = self._attempts(timeout)
        self._connect(replica)
        with attempts.translating(replica):
            names = public_models(replica, await self._ready_models(replica, attempts))
            return [await self._model_info(replica, name, attempts) for name in names]

    def for_model(self, name: str, route: str) -> Self:
        """A client that shares these channels, and uses only the replicas that serve `route`. It needs no closing."""
        client = copy.copy(self)
        client.model, client._route = name, route
        return client

    def _start(self, prompt: Prompt, options: GenerateOptions, stream: bool) -> AsyncGenerator[Chunk, None]:
        """Check the request at once, and send it when the first chunk is asked for."""
        request = encode_request(prompt, options, stream)
        return self._decoded(request, self._attempts(options.get("timeout")), decode_response)

    async def _decoded(
        self, request: Any, attempts: Attempts, decode: Callable[[Any], Decoded]
    ) -> AsyncGenerator[Decoded, None]:
        """Send a request, with retries, and yield its decoded responses."""
        while True:
            await self._prepare(attempts)
            with attempts.next_replica() as replica:
                stop = address_request(request, await self._model_name(replica, attempts))
                with self._replicas.staying_open():
                    stream = AsyncStream(self._stream_method(replica, attempts), request, stop, replica.streams)
                timer = asyncio.get_running_loop().call_later(attempts.deadline.remaining, stream.leave, TimeoutError())
                try:
                    while responses := await stream.read():
                        for response in responses:
                            chunk = await offload(partial(decode, response), response.ByteSize() > LARGE_BYTES)
                            attempts.started = True
                            yield chunk
                            if is_final(response):
                                return
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.INTERNAL:
                        raise
                    await asyncio.shield(self._raise_real_status(replica, request, attempts))
                finally:
                    timer.cancel()
                    stream.leave()
                raise cut_short(replica)

    async def _raise_real_status(self, replica: Replica, request: Any, attempts: Attempts) -> None:
        """If a write fails, grpc.aio reports INTERNAL instead of the real status, such as a refused secret.

        A call with a single message keeps its status, and looks the same on the wire. So the stop is sent in one.
        """
        method = replica.channel.unary_stream(_STREAM_METHOD, service_pb2.ModelInferRequest.SerializeToString)
        timeout = attempts.deadline.remaining + CLOSE_SECONDS
        async for _ in method(stop_request(request.model_name, request.id), timeout=timeout, metadata=self._metadata):
            pass

    async def _prepare(self, attempts: Attempts) -> None:
        """Wait until the next try is due, and close the channels that are no longer needed."""
        for pause in attempts.pauses():
            await asyncio.sleep(pause)
        await self._close_spent_channels()

    async def _close_spent_channels(self) -> None:
        for channel in self._replicas.spent_channels():
            await channel.close()

    async def _model_name(self, replica: Replica, attempts: Attempts) -> str:
        """Connect to the replica if need be, and ask it for the model's name if that is not known yet."""
        self._connect(replica)
        if self.model is None:
            self.model = self._choose_model(replica, await self._ready_models(replica, attempts))
        return self.model

    def _connect(self, replica: Replica) -> None:
        if replica.stub is None:  # An asyncio channel belongs to the loop that made it, so it is not made earlier.
            replica.open(grpc.aio, self._tls)

    async def _model_info(self, replica: Replica, name: str, attempts: Attempts) -> ModelInfo:
        request = service_pb2.ModelConfigRequest(name=name)
        return model_info((await replica.stub.ModelConfig(request, **self._call_options(attempts))).config)

    async def _ready_models(self, replica: Replica, attempts: Attempts) -> dict[str, Any]:
        """The metadata of each model that is ready, by name."""
        stub, metadata = replica.stub, {}
        index = await stub.RepositoryIndex(
            service_pb2.RepositoryIndexRequest(ready=True), **self._call_options(attempts)
        )
        for model in index.models:
            request = service_pb2.ModelMetadataRequest(name=model.name)
            metadata[model.name] = await stub.ModelMetadata(request, **self._call_options(attempts))
        return metadata
