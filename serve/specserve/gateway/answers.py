"""Gets the chunks of all of a request's choices from the model servers."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from ..client import CHOICE_INPUTS, AsyncClient, stream_choices
from ..runtime.api.errors import UnsupportedOption
from ..runtime.api.large_work import by_size, rough_size
from ..runtime.api.results import Chunk
from ..runtime.api.tasks import run_together
from .echo import empty_answer, needs_no_model
from .requests import Choice, Completion

Deliver = Callable[[int, Chunk], Awaitable[None]]  # takes a chunk, with the index of its choice

_SEPARATE_CALLS_AT_ONCE = 8


async def fetch_answers(client: AsyncClient, request: Completion, deliver: Deliver) -> None:
    stream = request.stream or request.needs_order
    if needs_no_model(request.choices[0]):
        return await _without_model(client, request, deliver)
    try:
        if isinstance(client, AsyncClient):
            return await _in_one_call(client, request, stream, deliver)
    except UnsupportedOption as error:
        if error.param not in CHOICE_INPUTS:
            raise
    return await _in_separate_calls(client, request, stream, deliver)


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


async def _in_separate_calls(client: AsyncClient, request: Completion, stream: bool, deliver: Deliver) -> None:
    """This is for a repository that an earlier release built, which makes one choice in a call."""
    waiting = enumerate(request.choices)

    async def answer(index: int, choice: Choice) -> None:
        if not stream:
            return await deliver(index, Chunk(**vars(await client.generate(choice.prompt, **choice.options))))
        size = rough_size(choice.prompt, choice.options)
        async with aclosing(await by_size(size, lambda: client.stream(choice.prompt, **choice.options))) as chunks:
            async for chunk in chunks:
                await deliver(index, chunk)
        return None

    async def in_turn() -> None:
        for index, choice in waiting:
            await answer(index, choice)

    await run_together(*(in_turn() for _ in request.choices[:_SEPARATE_CALLS_AT_ONCE]))
