"""/v1/chat/completions and /v1/completions: their bodies, and their calls to the model."""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ...runtime.api.errors import InvalidRequest
from ...runtime.api.limits import MAX_CHOICES
from ...runtime.api.options import GRAMMAR_OPTIONS
from ...runtime.api.results import Chunk, ModelInfo, Usage
from ..errors import ApiError
from ..exchange import Chunks, Exchange, ServedModel
from ..settings import Json, Settings, read_settings
from .completion_writer import ChatChoice, CompletionWriter, StreamOptions, TextChoice
from .requests import (
    ChatTools,
    ClosedObject,
    GeneratingBody,
    ListOf,
    Messages,
    NamedSchema,
    OpenObject,
    TokenLimit,
    ToolList,
    TopLogprobs,
    Unsupported,
    check_no_call_needed,
    invalid,
    must_be,
    only,
    read_body,
    schema_of_format,
    set_output_format,
    set_tools,
)

_TEXT_TOKENS = 16  # OpenAI's default for `max_tokens` on /v1/completions
_chat_only = partial(only, advice="It is only for /v1/chat/completions.")
# Only /v1/completions can score a prompt and write nothing.
_TextTokenLimit = Annotated[int, Field(ge=0), must_be("a whole number from 0")]


class _SchemaFormat(ClosedObject):
    type: str
    json_schema: NamedSchema

    @property
    def content(self) -> Json:
        return self.json_schema.content


class _FunctionName(ClosedObject):
    unchecked = frozenset({"name"})


def _as_tool_choice(choice: Any) -> Any:
    if choice in ("none", "auto"):
        return choice
    return {"type": "function", "function": _FunctionName.model_validate(choice).given()}


class _TextPart(OpenObject):
    type: Annotated[Any, only("text", advice="A prediction holds only parts of the type text.")]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, (str, list)):
        raise invalid(content, "a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Prediction(ClosedObject):
    type: Annotated[Any, only("content", advice="Use the type content.")]
    content: Annotated[ListOf[_TextPart], BeforeValidator(_as_parts)]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class _CompletionBody(GeneratingBody):
    n: int = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: Annotated[Any, AfterValidator(partial(schema_of_format, _SchemaFormat))] = None
    parallel_tool_calls: Any = None
    prediction: _Prediction | None = None

    best_of: Annotated[Any, only(1)] = None
    suffix: Annotated[Any, only("")] = None
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None
    audio: Unsupported = None
    web_search_options: Unsupported = None
    # These are vLLM's.
    length_penalty: Annotated[Any, only(1)] = None
    use_beam_search: Annotated[Any, only(False)] = None
    include_stop_str_in_output: Annotated[Any, only(False)] = None
    prompt_logprobs: Annotated[Any, only(advice="Send echo and logprobs to /v1/completions.")] = None


class ChatBody(_CompletionBody):
    messages: Messages
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: ChatTools | None = None
    tool_choice: Any = None
    functions: ToolList[Any] | None = None  # This and `function_call` are the older form of tools.
    function_call: Annotated[Any, AfterValidator(_as_tool_choice)] = "auto"
    echo: bool = False


class TextBody(_CompletionBody):
    prompt: Annotated[str | ListOf[int] | ListOf[str | list[Any]], must_be("a text, token ids, or a list of either")]
    max_tokens: _TextTokenLimit | None = None
    max_completion_tokens: _TextTokenLimit | None = None
    logprobs: Any = False
    echo: bool = False

    tools: Annotated[Any, _chat_only([])] = None
    functions: Annotated[Any, _chat_only([])] = None
    tool_choice: Annotated[Any, _chat_only("none", "auto")] = None
    function_call: Annotated[Any, _chat_only("none", "auto")] = None
    top_logprobs: Annotated[Any, _chat_only(0)] = None
    reasoning_effort: Annotated[Any, _chat_only("none")] = None
    chat_template_kwargs: Annotated[Any, _chat_only({})] = None
    add_generation_prompt: Annotated[Any, _chat_only(True)] = None
    continue_final_message: Annotated[Any, _chat_only(False)] = None


async def chat(data: object, model: ServedModel) -> Exchange:
    body, settings = await model.prepare(lambda: read_chat(data, model.info))
    may_call, logprobs = "tools" in settings.options, body.logprobs
    choices = [ChatChoice(may_call, bool(body.functions), logprobs) for _ in range(body.n)]
    writer = _writer(choices, body, model.info)
    chunks = model.generate([body.messages], body.n, settings.options, body.stream)
    return Exchange(chunks, writer, body.stream, settings.fields)


async def complete(data: object, model: ServedModel) -> Exchange:
    body, prompts, settings = await model.prepare(lambda: read_text(data, model.info))
    options, choices = settings.options, []
    for prompt in prompts:
        echoed = await _as_text(model, prompt) if body.echo else ""
        choices += [TextChoice(echoed, "logprobs" in options) for _ in range(body.n)]
    writer = _writer(choices, body, model.info)
    if "prompt_logprobs" in options:
        chunks = _with_end_tokens(model, prompts, body.n, options, body.stream)
    elif options["max_tokens"] == 0 and not options.get("min_tokens"):
        chunks = _empty_answers(model, prompts, body.n, options)
    else:
        chunks = model.generate(prompts, body.n, options, body.stream)
    return Exchange(chunks, writer, body.stream, settings.fields)


def _writer(choices: Sequence[ChatChoice | TextChoice], body: _CompletionBody, info: ModelInfo) -> CompletionWriter:
    return CompletionWriter(choices, body.n, body.model or info.name, body.stream_options, body.prediction is not None)


def read_chat(data: object, info: ModelInfo) -> tuple[ChatBody, Settings]:
    body = read_body(ChatBody, data)
    if body.echo:
        raise ApiError(400, "echo is only for /v1/completions. Leave it out.", "echo", "unsupported_parameter")
    settings = _shared_settings(body, 1, info)
    set_tools(settings, body.given())
    if not body.functions:
        check_no_call_needed(body.function_call, "function_call", "functions")
    elif body.tools:
        raise ApiError(400, "functions and tools are both set. Send only tools.", "functions")
    else:
        settings.set("tools", [{"type": "function", "function": each} for each in body.functions], "functions")
        settings.set("tool_choice", body.function_call, "function_call")
        settings.set("parallel_tool_calls", False, "functions")
    if body.logprobs:
        settings.options["logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        message = f"top_logprobs is {body.top_logprobs}, which needs logprobs. Set it to true."
        raise ApiError(400, message, "top_logprobs")
    return body, settings


def read_text(data: object, info: ModelInfo) -> tuple[TextBody, list[Any], Settings]:
    """Each of the prompts is a text or a tuple of token ids."""
    body = read_body(TextBody, data)
    is_several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if is_several else [body.prompt]
    settings = _shared_settings(body, len(prompts), info)
    if body.logprobs is not False:  # A logprobs of 0 equals False, but asks for the chosen tokens' log probabilities.
        settings.options["logprobs"] = body.logprobs
        if body.echo:
            settings.set("prompt_logprobs", body.logprobs, "echo")
    # OpenAI has no structured output on this route, and its default limit would cut nearly every such answer short.
    has_limit = (body.max_tokens, body.max_completion_tokens) != (None, None)
    if not has_limit and settings.options.keys().isdisjoint(GRAMMAR_OPTIONS):
        settings.options["max_tokens"] = _TEXT_TOKENS
    if info.max_seq_len and settings.options["max_tokens"]:
        _check_fit(prompts, info.max_seq_len - 1)
    return body, [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts], settings


def _shared_settings(body: ChatBody | TextBody, prompts: int, info: ModelInfo) -> Settings:
    if not 1 <= body.n * prompts <= MAX_CHOICES:
        message = f"n is {body.n} for {prompts} prompts, but a request makes 1 to {MAX_CHOICES} choices."
        raise ApiError(400, message, "n")
    settings = read_settings(body.given(), info)
    if body.max_completion_tokens is not None:
        settings.set("max_tokens", body.max_completion_tokens, "max_completion_tokens")
    set_output_format(settings, body, body.response_format, "response_format")
    if text := body.prediction and body.prediction.text:  # A backend without predictions would refuse an empty one.
        settings.options["prediction"] = text
    return settings


def _check_fit(prompts: list[Any], limit: int) -> None:
    """The server would refuse too many token ids as well, but only after they had been checked and copied."""
    if (longest := max((len(prompt) for prompt in prompts if isinstance(prompt, list)), default=0)) > limit:
        raise ApiError(
            400,
            f"prompt has {longest} tokens, but this server takes 1 to {limit}. "
            "Shorten it, or build with a larger limits.max_seq_len.",
            "prompt",
            "context_length_exceeded",
        )


async def _as_text(model: ServedModel, prompt: str | tuple[int, ...]) -> str:
    if isinstance(prompt, str):
        return prompt
    return (await model.run_task("detokenize", "", {"input_ids": prompt, "skip_special_tokens": False})).text


async def _empty_answers(model: ServedModel, prompts: list[Any], n: int, options: Json) -> Chunks:
    """Answer a request for no tokens. The prompts are only tokenized, to check and count them."""
    for number, prompt in enumerate(prompts):
        text, ids = (prompt, None) if isinstance(prompt, str) else ("", prompt)
        tokens = (await model.run_task("tokenize", text, options | {"max_tokens": 1, "input_ids": ids})).token_ids
        for choice in range(n):
            yield number * n + choice, Chunk("", finish_reason="length", usage=Usage(len(tokens), 0))


async def _with_end_tokens(model: ServedModel, prompts: list[Any], n: int, options: Json, stream: bool) -> Chunks:
    """Score the prompts, and give an answer that ends at once an entry for its end token.

    Evaluators such as lm-eval ask for one token after a scored prompt, and drop the last entry without looking at it.
    An end token is no part of an answer, so it is generated again as an ordinary token to get that entry.
    """
    again = options | {"max_tokens": 1, "end_id": -1, "prompt_logprobs": None, "stop_token_ids": None}
    async with aclosing(model.generate(prompts, n, options, stream)) as chunks:
        async for index, chunk in chunks:
            if chunk.prompt_logprobs and chunk.finish_reason == "stop" and not chunk.token_ids:
                seed = {"seed": chunk.seed} if options["temperature"] else {}
                with suppress(InvalidRequest):  # Under a grammar, an end token cannot be an ordinary one.
                    async for _, end in model.generate([prompts[index // n]], 1, again | seed, stream=False):
                        chunk = replace(chunk, logprobs=end.logprobs)
            yield index, chunk
