"""Gets the chunks of all of a request's choices from the model servers."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from ..client import AsyncClient, stream_choices
from ..runtime.api.results import Chunk
from .echo import empty_answer, needs_no_model
from .requests import Completion

Deliver = Callable[[int, Chunk], Awaitable[None]]  # takes a chunk, with the index of its choice


async def fetch_answers(client: AsyncClient, request: Completion, deliver: Deliver) -> None:
    stream = request.stream or request.needs_order
    if needs_no_model(request.choices[0]):
        return await _without_model(client, request, deliver)
    return await _in_one_call(client, request, stream, deliver)


async def _without_model(client: AsyncClient, request: Completion, deliver: Deliver) -> None:
    for first in range(0, len(request.choices), request.n):
        chunk = await empty_answer(client, request.choices[first])
        for index in range(first, first + request.n):
            await deliver(index, chunk)


async def _in_one_call(client: AsyncClient, request: Completion, stream: bool, deliver: Deliver) -> None:
    """One server admits and drains the choices together, and the prompt is sent and tokenized once."""
    prompts = [choice.options.get("input_ids", choice.prompt) for choice in request.choices[:: request.n]]
    options: Any = request.choices[0].options | {"input_ids": None}
    async with aclosing(stream_choices(client, prompts, request.n, options, stream)) as chunks:
        async for index, chunk in chunks:
            await deliver(index, chunk)
