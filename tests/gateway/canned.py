"""The gateway in this process, in front of a client that plays back chunks and records what it was asked."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import openai
from starlette.testclient import TestClient

from specserve.client._protocol import encode_request
from specserve.gateway.app import make_app
from specserve.runtime.api.options import OPTIONS
from specserve.runtime.api.results import Chunk, ModelInfo, Reply, Speculation, TokenLogprob, Usage

INFO = ModelInfo("tiny", "cpu", max_seq_len=100, options=tuple(OPTIONS))
CHAT = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}


def token(spelling, logprob=-1.0, top=()):
    data = spelling if isinstance(spelling, bytes) else spelling.encode()
    return TokenLogprob(0, data.decode(errors="replace"), list(data), logprob, list(top))


def finished(*chunks, reason="stop"):
    usage = Usage(5, 3, cached_tokens=4, reasoning_tokens=2)
    return [*chunks[:-1], replace(chunks[-1], finish_reason=reason, usage=usage, speculation=Speculation(), seed=0)]


class CannedClient(nullcontext):
    """An exception among the chunks is raised in its turn."""

    def __init__(self, chunks):
        super().__init__()
        self.chunks, self.calls = chunks or finished(Chunk("Hello")), []

    async def describe(self):
        return INFO

    async def stream(self, prompt, **options):
        self._check(prompt, options)
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def generate(self, prompt, **options):
        return Reply.from_chunks([chunk async for chunk in self.stream(prompt, **options)])

    async def tokenize(self, prompt, **options):
        self._check(prompt, options)
        return [*str(prompt).encode(errors="replace"), *options.get("input_ids", ())]

    async def detokenize(self, token_ids, skip_special_tokens=False):
        self._check("", {"input_ids": token_ids})
        return bytes(token % 128 for token in token_ids).decode()

    def _check(self, prompt, options):
        encode_request(prompt, options, stream=False)
        self.calls.append((prompt, options))


@contextmanager
def canned(chunks=(), **arguments):
    """A plain HTTP client. Its `api` is the openai package, which checks every answer against its own types."""
    client = CannedClient(chunks)
    with TestClient(make_app(client, **arguments), raise_server_exceptions=False) as web:
        web.calls = client.calls
        web.api = openai.OpenAI(
            base_url=f"{web.base_url}/v1",
            api_key="key",
            max_retries=0,
            http_client=web,
            _strict_response_validation=True,
        )
        yield web
