"""/tokenize and /detokenize, with vLLM's fields."""

from ..client import AsyncClient, Prompt
from ..runtime.api.results import ModelInfo
from .bodies import DetokenizeBody, TokenizeBody, validated
from .errors import ApiError, in_own_words
from .fields import Json, screened
from .settings import Settings, plain_options
from .tools import TOOL_FIELDS, set_tools

_PROMPT_FIELDS = {
    *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("chat_template_kwargs", "reasoning_effort", *TOOL_FIELDS),
}


def read_tokenize(body: object, _: ModelInfo) -> tuple[Prompt, Json]:
    """The prompt and its options."""
    given = screened(body, {*_PROMPT_FIELDS, *TokenizeBody.model_fields}, {"return_token_strs": (False,)})
    read = validated(TokenizeBody, given)
    if (read.prompt is None) == (read.messages is None):
        raise ApiError(400, "Send either prompt or messages, and not both.", "prompt")
    prompt: Prompt = (read.messages or []) if read.prompt is None else read.prompt
    settings = Settings(plain_options(given))
    set_tools(settings, given)
    return prompt, settings.options


async def tokenize(client: AsyncClient, prompt: Prompt, options: Json, info: ModelInfo) -> Json:
    with in_own_words({"task": "/tokenize"}):
        tokens = await client.tokenize(prompt, **options)
    return {"count": len(tokens), "max_model_len": info.max_seq_len, "tokens": tokens, "token_strs": None}


def read_detokenize(body: object) -> DetokenizeBody:
    return validated(DetokenizeBody, screened(body, DetokenizeBody.model_fields))


async def detokenize(client: AsyncClient, read: DetokenizeBody) -> Json:
    if not read.tokens:
        return {"prompt": ""}
    with in_own_words({"input_ids": "tokens", "task": "/detokenize", "skip_special_tokens": "/detokenize"}):
        return {"prompt": await client.detokenize(read.tokens, skip_special_tokens=read.skip_special_tokens)}
