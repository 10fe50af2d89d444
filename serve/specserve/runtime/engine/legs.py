"""Runs a long request in legs, where the KV cache has no room for every request to reach its `max_tokens`.

Many clients ask for as many tokens as fit, and then stop after a few hundred. So a request is promised only the
pages for its next leg. If it must wait for those, its cache may be given to others, and is then computed again. The
text is the same, because a token depends only on the seed and the tokens before it.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from ..api.tokens import TokenChunk, TokenRequest
from ..speculation.loop import SpeculativeLoop
from .scheduler import Requeue

LEG_TOKENS = 256


def first_leg(request: TokenRequest) -> TokenRequest:
    return replace(request, max_tokens=min(request.max_tokens, LEG_TOKENS))


async def in_legs(loop: SpeculativeLoop, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
    while True:
        made: list[int] = []
        async with aclosing(loop.generate(first_leg(request))) as chunks:
            async for chunk in chunks:
                made += chunk.tokens
                goes_on = chunk.finish_reason == "length" and len(made) < request.max_tokens
                yield replace(chunk, finish_reason=None) if goes_on else chunk
        if not goes_on:
            return
        min_tokens = max(0, request.options.min_tokens - len(made))
        request = replace(
            request,
            prompt=[*request.prompt, *made],
            options=replace(request.options, min_tokens=min_tokens, reuse_prefix=True, prompt_logprobs=None),
            max_tokens=request.max_tokens - len(made),
            resumed=request.resumed + len(made),
        )
        await Requeue(first_leg(request).max_length)
