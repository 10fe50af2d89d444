"""Several choices in one call, which one server admits, drains and cancels together."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from ..runtime.api.large_work import by_size, rough_size
from ..runtime.api.results import Chunk
from ._async import AsyncClient
from ._protocol import (
    GenerateOptions,
    Prompt,
    add_input,
    decode_response,
    encode_options,
    encode_request,
    response_indexes,
)


async def stream_choices(
    client: AsyncClient,
    prompts: Sequence[Prompt | tuple[int, ...]],
    num_choices: int,
    options: GenerateOptions,
    stream: bool,
) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Yield each chunk with the number of its choice. Without `stream`, a choice is one chunk.

    A tuple is token ids, and only a single prompt may be messages.
    """

    def decode(response: Any) -> tuple[int, Chunk]:
        prompt, choice = response_indexes(response)
        return prompt * num_choices + choice, decode_response(response)

    request = await by_size(rough_size(prompts, options), lambda: _encoded(prompts, num_choices, options, stream))
    attempts, finished = client._attempts(options.get("timeout")), set[int]()
    async with aclosing(client._decoded(request, attempts, decode, len(prompts) * num_choices)) as chunks:
        async for index, chunk in chunks:
            if index not in finished:
                yield index, chunk
            if not stream:  # No choice is half delivered, so another replica can still take over.
                finished.add(index)
                attempts.started = False


def _encoded(prompts: Sequence[Any], num_choices: int, options: GenerateOptions, stream: bool) -> Any:
    if len(prompts) > 1:
        request = encode_options(options, stream)
        add_input(request, "prompts", "BYTES", [json.dumps(prompts, ensure_ascii=False, separators=(",", ":"))])
    elif isinstance(prompts[0], tuple):
        request = encode_request("", {**options, "input_ids": prompts[0]}, stream)
    else:
        request = encode_request(prompts[0], options, stream)
    if num_choices > 1:
        add_input(request, "num_choices", "INT32", [num_choices])
    return request
