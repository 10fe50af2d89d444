"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Annotated, Any

from starlette.responses import Response

from ...runtime.api.errors import InvalidRequest
from ..errors import ApiError, api_error
from ..exchange import ServedModel, json_response
from ..settings import Settings, plain_options
from .requests import ChatTools, ClosedObject, ListOf, Messages, must_be, only, read_body, set_tools

_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs", "reasoning_effort")


class _TokenizeBody(ClosedObject):
    unchecked = frozenset({"add_special_tokens", "tool_choice", "parallel_tool_calls", *_TEMPLATE_FIELDS})
    model: str = ""
    prompt: str | None = None
    messages: Messages | None = None
    tools: ChatTools | None = None
    return_token_strs: Annotated[Any, only(False)] = None


class _DetokenizeBody(ClosedObject):
    model: str = ""
    tokens: Annotated[ListOf[int], must_be("a list of token ids")]
    skip_special_tokens: bool = False


async def tokenize(data: object, model: ServedModel) -> Response:
    body = await model.prepare(lambda: read_body(_TokenizeBody, data))
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "Send either prompt or messages, and not both.", "prompt")
    settings = Settings(plain_options(body.given()))
    set_tools(settings, body.given())
    prompt = body.messages if body.prompt is None else body.prompt
    tokens = (await model.run_task("tokenize", prompt, settings.options)).token_ids
    answer = {"count": len(tokens), "max_model_len": model.info.max_seq_len, "tokens": tokens, "token_strs": None}
    return json_response(answer)


async def detokenize(data: object, model: ServedModel) -> Response:
    body = await model.prepare(lambda: read_body(_DetokenizeBody, data))
    options = {"input_ids": body.tokens, "skip_special_tokens": body.skip_special_tokens}
    try:
        text = (await model.run_task("detokenize", "", options)).text if body.tokens else ""
    except InvalidRequest as error:
        raise api_error(error, {"input_ids": "tokens"}) from error
    return json_response({"prompt": text})
