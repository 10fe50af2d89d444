"""The gateway and its real client in this process, in front of a fake gRPC stub that plays back chunks.

The stub reads requests and writes responses with the server's own code, so only Triton and the model are missing.
"""

import asyncio
from contextlib import aclosing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import openai
from starlette.testclient import TestClient
from tritonclient.grpc import service_pb2

from specbuild.store.templates import read_config
from specserve import AsyncClient, SpecserveError
from specserve.gateway.app import make_app
from specserve.runtime.api.errors import write_error
from specserve.runtime.api.options import OPTIONS
from specserve.runtime.api.results import Chunk, ModelInfo, Speculation, TokenLogprob, Usage
from specserve.runtime.api.tensor_cache import TensorCache
from specserve.runtime.api.wire import is_stop, read_request
from specserve.runtime.triton.responses import Responder
from support.wire import input_arrays, response_message

INFO = ModelInfo("tiny", "cpu", max_seq_len=100, options=tuple(OPTIONS), exact=True)
CHAT = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}

_OUTPUTS = {tensor.name for tensor in read_config("public").output}
_TRITON = SimpleNamespace(
    Tensor=lambda name, array: (name, array),
    InferenceResponse=lambda output_tensors: response_message(dict(output_tensors)),
)


def token(spelling, logprob=-1.0, top=()):
    data = spelling if isinstance(spelling, bytes) else spelling.encode()
    return TokenLogprob(0, data.decode(errors="replace"), list(data), logprob, list(top))


def finished(*chunks, reason="stop"):
    usage = Usage(5, 3, cached_tokens=4, reasoning_tokens=2)
    last = replace(chunks[-1], finish_reason=reason, usage=usage, speculation=Speculation(), seed=0, prompt_tokens=5)
    return [*chunks[:-1], last]


class Stub:
    """Every choice gets the same chunks. An exception among them takes its turn, as a server's error if it is ours.

    `calls` has each request's prompt and the options that it set, and `requests` has each as the server read it.
    """

    def __init__(self, chunks=(), info=None):
        self.info = info or INFO
        self.chunks, self.calls, self.requests = chunks or finished(Chunk("Hello")), [], []

    def client(self, model=None, others=()):
        """`others` are the stubs of further replicas."""
        stubs = [self, *others]
        client = AsyncClient([f"unix:/nonexistent/{number}" for number in range(len(stubs))], model, retries=0)
        for replica, stub in zip(client._replicas.candidates(), stubs, strict=True):
            replica.stub = stub
        return client

    def ModelStreamInfer(self, **_):
        return _Call(self._responses)

    async def RepositoryIndex(self, request, **_):
        return service_pb2.RepositoryIndexResponse(models=[{"name": self.info.name}])

    async def ModelMetadata(self, request, **_):
        return service_pb2.ModelMetadataResponse(inputs=[{"name": "messages"}])

    async def ModelConfig(self, request, **_):
        parameters = {key: {"string_value": value} for key, value in self.info.to_parameters().items()}
        return service_pb2.ModelConfigResponse(config={"name": self.info.name, "parameters": parameters})

    async def answer(self, prompt, options):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def _responses(self, message):
        assert message.model_name == self.info.name
        try:
            request = read_request(tensors := input_arrays(message), {})
            given = {name: getattr(request.options, name) for name, each in OPTIONS.items() if each.tensor in tensors}
            self.calls.append((request.prompts or request.prompt, given))
            self.requests.append(request)
            prompts = list(request.each_prompt())
            for choice in range(request.total_choices):
                sent, prompt = [], prompts[choice // request.num_choices]
                responder = Responder(
                    _TRITON, TensorCache(_TRITON), SimpleNamespace(send=sent.append), request, _OUTPUTS, choice
                )
                async for chunk in self.answer(*prompt) if request.task == "generate" else _task(request.task, *prompt):
                    responder.add(chunk)
                    await responder.send_if_due()
                    while sent:
                        yield sent.pop()
                yield _flagged(await responder.response(), is_final=choice == request.total_choices - 1)
        except SpecserveError as error:
            yield service_pb2.ModelStreamInferResponse(error_message=write_error(error))


def _flagged(response, is_final):
    response.infer_response.parameters["triton_final_response"].bool_param = is_final
    return response


async def _task(task, prompt, options):
    """Each byte is a token."""
    text = bytes(each % 128 for each in options.input_ids).decode() if task == "detokenize" else ""
    ids = [*str(prompt).encode(errors="replace"), *options.input_ids] if task == "tokenize" else []
    yield finished(Chunk(text, ids))[0]


class _Call:
    """It stands in for grpc.aio's call. A second message is a stop, and the call ends once it has been half-closed."""

    def __init__(self, answer):
        self._answer, self._work, self._responses = answer, None, asyncio.Queue()

    async def __aiter__(self):
        while (response := await self._responses.get()) is not None:
            if isinstance(response, Exception):
                raise response
            yield response

    async def write(self, message):
        if self._work:
            assert is_stop(input_arrays(message))
            self._work.cancel()
        else:
            self._work = asyncio.create_task(self._respond(message))

    async def done_writing(self):
        self._work.add_done_callback(lambda _: self.cancel())

    def cancel(self):
        self._responses.put_nowait(None)

    async def _respond(self, message):
        try:
            async with aclosing(self._answer(message)) as responses:
                async for response in responses:
                    self._responses.put_nowait(response)
                    await asyncio.sleep(0)
        except Exception as error:
            self._responses.put_nowait(error)


@contextmanager
def canned(chunks=(), model=None, **arguments):
    """A plain HTTP client. Its `api` is the openai package, which checks every answer against its own types."""
    stub = Stub(chunks)
    with TestClient(make_app(stub.client(model), **arguments), raise_server_exceptions=False) as web:
        web.calls, web.requests = stub.calls, stub.requests
        web.api = openai.OpenAI(
            base_url=f"{web.base_url}/v1",
            api_key="key",
            max_retries=0,
            http_client=web,
            _strict_response_validation=True,
        )
        yield web
