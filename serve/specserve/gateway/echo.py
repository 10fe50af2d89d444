"""What an echoed prompt needs beyond one call to the model."""

from dataclasses import replace

from ..client import AsyncClient
from ..runtime.api.errors import InvalidRequest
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


async def with_end_token(client: AsyncClient, choice: Choice, chunk: Chunk) -> Chunk:
    """Evaluators such as lm-eval ask for one token after a scored prompt, and then drop the last entry unseen.

    An end token is no part of an answer. So where it came first, it is drawn again as an ordinary one, for its entry.
    """
    if not (chunk.prompt_logprobs and chunk.finish_reason == "stop" and not chunk.token_ids):
        return chunk
    options: Json = choice.options | {"max_tokens": 1, "end_id": -1, "prompt_logprobs": None, "stop_token_ids": None}
    if options["temperature"]:
        options["seed"] = chunk.seed
    try:
        return replace(chunk, logprobs=(await client.generate(choice.prompt, **options)).logprobs)
    except InvalidRequest:  # Under a grammar, an end token cannot be an ordinary one.
        return chunk
