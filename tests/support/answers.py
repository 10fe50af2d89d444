"""The real text layer, over tokens that a test dictates or over scripted runners."""

import asyncio

from specserve import Reply
from specserve.runtime.api.options import OPTIONS, Options
from specserve.runtime.api.tokens import TokenChunk
from specserve.runtime.text.generator import TextGenerator

HI = [{"role": "user", "content": "Hi"}]
ZONE = {"type": "object", "properties": {"zone": {"type": "string", "maxLength": 3}}, "required": ["zone"]}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": ZONE | {"additionalProperties": False}}}
PING = {"type": "function", "function": {"name": "clock.ping"}}


class Dictation:
    """A token source that yields the rounds that it is given."""

    rounds, finish_reason = ([],), "stop"

    async def generate(self, request):
        self.request = request
        for tokens in self.rounds[:-1]:
            yield TokenChunk(tokens)
        yield TokenChunk(self.rounds[-1], self.finish_reason)

    def close(self):
        pass


def options_of(given):
    """Options as a client converts them. The client itself needs gRPC, which the GPU image's tests do not have."""
    return Options(
        **{name: OPTIONS[name].type.from_caller(value) for name, value in given.items() if value is not None}
    )


def chunks_of(generator, prompt=HI, **options):
    async def collect():
        return [chunk async for chunk in generator.generate(prompt, options_of(options))]

    return asyncio.run(collect())


def reply_of(generator, prompt=HI, **options):
    return Reply.from_chunks(chunks_of(generator, prompt, **options))


def dictated(tokenizer, *rounds, finish_reason="stop"):
    source = Dictation()
    source.rounds, source.finish_reason = rounds or ([],), finish_reason
    return TextGenerator(tokenizer, source, 4096, [tokenizer.backend.token_to_id("<|end|>")])


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
