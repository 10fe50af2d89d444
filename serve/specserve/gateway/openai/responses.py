"""/v1/responses, without stored state. Its body becomes a chat, which runs like any other."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from ...runtime.api.results import ModelInfo, ToolCall
from ..errors import ApiError, too_large
from ..exchange import Exchange, ServedModel, to_json
from ..limits import MAX_REPEATED_BYTES
from ..settings import Json, Settings, read_settings
from .requests import (
    ClosedObject,
    GeneratingBody,
    ListOf,
    NamedSchema,
    OpenObject,
    TokenLimit,
    ToolList,
    TopLogprobs,
    by_type,
    check_is_function,
    invalid,
    must_be,
    only,
    read_body,
    schema_of_format,
    set_output_format,
    set_tools,
    unsupported,
)
from .response_writer import ResponseWriter

_SEND_THE_HISTORY = "Nothing is stored, so send the whole history as input."
_LOGPROBS = "message.output_text.logprobs"
# The other values ask about items that our answers never have, or for encrypted reasoning, which plain text replaces.
_INCLUDABLE = (
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url", "file_search_call.results"),
    *("web_search_call.results", "web_search_call.action.sources", "code_interpreter_call.outputs"),
    "computer_call_output.output.image_url",
)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class _TextPart(OpenObject):
    text: str


class _RefusalPart(OpenObject):
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_PARTS: dict[str, Any] = dict.fromkeys(_TEXT_TYPES, _TextPart) | {"refusal": _RefusalPart}


def _text_of_part(part: Any) -> Any:
    return by_type(part, _PARTS, "The model reads only text, so send input_text.").text


def _as_parts(content: Any) -> Any:
    if not isinstance(content, (str, list)):
        raise invalid(content, "a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Texts = ListOf[Annotated[str, PlainValidator(_text_of_part)]]
_Content = Annotated[_Texts, BeforeValidator(_as_parts)]
_Role = Literal["user", "assistant", "system", "developer"]


class _Message(OpenObject):
    role: Annotated[_Role, must_be("one of user, assistant, system, developer")]
    content: _Content


class _Reasoning(OpenObject):
    """An item that has only `encrypted_content` comes from another provider, and means nothing to this model."""

    content: _Texts | None = None
    summary: _Texts | None = None


class _FunctionCall(OpenObject):
    name: str
    arguments: str
    call_id: str


class _FunctionOutput(OpenObject):
    output: _Content
    call_id: str


_ITEMS: dict[str, Any] = {"message": _Message, "reasoning": _Reasoning}
_ITEMS |= {"function_call": _FunctionCall, "function_call_output": _FunctionOutput}


def _item(item: Any) -> Any:
    if isinstance(item, dict) and (item.keys() == {"id"} or item.get("type") == "item_reference"):
        raise unsupported("item_reference", "Nothing is stored, so send the item itself.", "type")
    return by_type(item, _ITEMS, "Send message, reasoning, function_call or function_call_output.", "message")


def _as_items(given: Any) -> Any:
    if not isinstance(given, (str, list)):
        raise invalid(given, "a string or a list of items")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Function(ClosedObject):
    unchecked = frozenset({"type", "output_schema", *_FUNCTION_FIELDS})
    defer_loading: Annotated[Any, only(False)] = None
    allowed_callers: Annotated[Any, only(["direct"])] = None


class _FunctionName(OpenObject):
    name: str


def _as_chat_tool(kind: type[OpenObject], tool: Any) -> Json:
    """A chat completion has a function's fields one level further down."""
    given = kind.model_validate(check_is_function(tool)).given()
    return {"type": "function", "function": {name: given[name] for name in _FUNCTION_FIELDS if name in given}}


class _AllowedTools(ClosedObject):
    type: str
    mode: Any = "auto"
    tools: ToolList[Annotated[Json, PlainValidator(partial(_as_chat_tool, _FunctionName))]]


def _as_chat_tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _AllowedTools.model_validate(choice)
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": allowed.tools}}
    return choice if isinstance(choice, str) else _as_chat_tool(_FunctionName, choice)


class _SchemaFormat(NamedSchema):
    type: str


class _TextOptions(ClosedObject):
    format: Annotated[Any, AfterValidator(partial(schema_of_format, _SchemaFormat))] = None
    verbosity: Annotated[Any, only("medium")] = None


class _ReasoningOptions(ClosedObject):
    unchecked = frozenset({"summary", "generate_summary"})  # The reasoning is returned in full, whatever these say.
    effort: Any = None
    context: Annotated[Any, only("auto")] = None
    mode: Annotated[Any, only("standard")] = None
    experimental: Annotated[Any, only({})] = None


class _StreamOptions(ClosedObject):
    unchecked = frozenset({"include_obfuscation", "include_usage"})


def _check_includable(names: list[str]) -> list[str]:
    for name in names:
        if name not in _INCLUDABLE:
            raise unsupported(name, f"Leave it out, or ask for {_LOGPROBS}.")
    return names


class ResponsesBody(GeneratingBody):
    # The added fields only tune features that we do not have.
    unchecked = GeneratingBody.unchecked | {"max_tool_calls", "storage_routing", "access_programs", "image"}
    instructions: str | None = None
    input: Annotated[ListOf[Annotated[Any, PlainValidator(_item)]], BeforeValidator(_as_items)] | None = None
    max_output_tokens: TokenLimit | None = None
    tools: ToolList[Annotated[Json, PlainValidator(partial(_as_chat_tool, _Function))]] | None = None
    tool_choice: Annotated[Any, PlainValidator(_as_chat_tool_choice)] = None
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    stream_options: _StreamOptions | None = None
    include: Annotated[ListOf[str], must_be("a list of strings"), AfterValidator(_check_includable)] | None = None
    top_logprobs: TopLogprobs = 0
    metadata: dict[Any, Any] | None = None

    messages: Annotated[Any, only(advice="On this route, send input.")] = None
    max_tokens: Annotated[Any, only(advice="On this route, send max_output_tokens.")] = None
    max_completion_tokens: Annotated[Any, only(advice="On this route, send max_output_tokens.")] = None
    reasoning_effort: Annotated[Any, only(advice="On this route, send reasoning.effort.")] = None
    response_format: Annotated[Any, only(advice="On this route, send text.format.")] = None
    previous_response_id: Annotated[Any, only(advice=_SEND_THE_HISTORY)] = None
    conversation: Annotated[Any, only(advice=_SEND_THE_HISTORY)] = None
    prompt: Annotated[Any, only(advice="Nothing is stored, so send the text as instructions.")] = None
    background: Annotated[Any, only(False, advice="Nothing is stored, so wait for the answer, or stream it.")] = None
    background_options: Annotated[Any, only({})] = None
    context_management: Annotated[Any, only([])] = None
    truncation: Annotated[Any, only("disabled", advice="Leave out the oldest items yourself.")] = None


async def respond(data: Any, model: ServedModel) -> Exchange:
    body, messages, settings = await model.prepare(lambda: read_request(data, model.info))
    repeated = await model.prepare(lambda: _repeated_fields(data, body, settings.options))
    writer = ResponseWriter(body.model or model.info.name, repeated, "logprobs" in settings.options)
    # Only a stream shows where the calls lie in the text, which is needed to pick out the text's log probabilities.
    stream = body.stream or {"logprobs", "tools"} <= settings.options.keys()
    return Exchange(model.generate([messages], 1, settings.options, stream), writer, body.stream, settings.fields)


def read_request(data: object, info: ModelInfo) -> tuple[ResponsesBody, list[Json], Settings]:
    """Return the body, and the messages and options of its chat."""
    body = read_body(ResponsesBody, data)
    if not (body.input or body.instructions):
        raise ApiError(400, "input is missing or empty. Send a string, or a list of one or more items.", "input")
    given = body.given()
    settings = read_settings(given, info)
    settings.fields["messages"] = "input"
    if body.reasoning.effort is not None:
        settings.set("reasoning_effort", body.reasoning.effort, "reasoning.effort")
    if body.max_output_tokens:
        settings.set("max_tokens", body.max_output_tokens, "max_output_tokens")
    set_output_format(settings, body, body.text.format, "text.format")
    set_tools(settings, given)
    if body.top_logprobs or _LOGPROBS in (body.include or ()):
        settings.set("logprobs", body.top_logprobs, "top_logprobs" if body.top_logprobs else "include")
    return body, _messages(body), settings


def _messages(body: ResponsesBody) -> list[Json]:
    """Make chat messages of the items. An answer's reasoning, text and calls are several items, but one message."""
    # Until the end, each message's content and reasoning are lists of texts.
    messages: list[Json] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []

    def answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in body.input or ():
        if isinstance(item, _FunctionCall):
            answer().setdefault("tool_calls", []).append(ToolCall(item.call_id, item.name, item.arguments).to_json())
        elif isinstance(item, _FunctionOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, _Reasoning):
            if text := "\n\n".join(item.content or item.summary or ()):
                answer().setdefault("reasoning_content", []).append(text)
        elif not _joins_last(item, messages, body.instructions):
            messages.append({"role": item.role, "content": item.content})
        elif messages[-1]["content"] != [""]:
            messages[-1]["content"] += item.content
        else:
            messages[-1]["content"] = item.content
    for message in messages:
        texts = message["content"]
        message["content"] = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
        if "reasoning_content" in message:
            message["reasoning_content"] = "\n\n".join(message["reasoning_content"])
    return messages


def _joins_last(item: _Message, messages: list[Json], instructions: str | None) -> bool:
    """Many templates take only one system message, and all of them want results right after their calls."""
    if item.role == "assistant" and messages and messages[-1]["role"] == "assistant":
        return messages[-1]["content"] in ([], [""]) or "tool_calls" in messages[-1]
    return item.role in ("system", "developer") and bool(instructions) and len(messages) == 1


def _repeated_fields(data: Json, body: ResponsesBody, options: Json) -> Json:
    """The request's fields that its response repeats. A stream has them three times, so their size has a limit."""
    repeated = {
        "metadata": body.metadata or {},
        "text": {"format": (data.get("text") or {}).get("format") or {"type": "text"}},
        "tool_choice": data.get("tool_choice") or "auto",
        "tools": data.get("tools") or [],
    }
    sizes = {name: len(to_json(value)) for name, value in repeated.items()}
    if sum(sizes.values()) > MAX_REPEATED_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        raise too_large(
            f"{name} takes {sizes[name]} bytes, but the fields that a response repeats may take "
            f"{MAX_REPEATED_BYTES} in all. Shorten it.",
            name,
        )
    return repeated | {
        "instructions": body.instructions,  # The model's context is what limits these.
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": options["temperature"],
        "top_logprobs": body.top_logprobs,
        "top_p": options.get("top_p", 1),
    }
