"""The parts of a completion that need the server's tokenizer and not its model."""

from dataclasses import replace

from ..client import AsyncClient
from ..runtime.api.results import Chunk, Usage
from .fields import Json
from .requests import Choice, Completion


async def with_leads(client: AsyncClient, request: Completion) -> Completion:
    """Spell out the prompts of token ids that are to be echoed."""
    if not request.echo:
        return request
    choices: list[Choice] = []
    for index, choice in enumerate(request.choices):
        if ids := choice.options.get("input_ids"):
            choice = replace(choice, lead=choices[-1].lead if index % request.n else await client.detokenize(ids))
        choices.append(choice)
    return replace(request, choices=choices)


def needs_no_model(choice: Choice) -> bool:
    limit, options = choice.options.get("max_tokens"), choice.options
    asks_for_more = "prompt_logprobs" in options or options.get("min_tokens")
    return isinstance(choice.prompt, str) and type(limit) is int and limit == 0 and not asks_for_more


async def empty_answer(client: AsyncClient, choice: Choice) -> Chunk:
    options: Json = choice.options | {"max_tokens": 1}
    tokens = await client.tokenize(choice.prompt, **options)
    return Chunk("", finish_reason="length", usage=Usage(len(tokens), 0))
