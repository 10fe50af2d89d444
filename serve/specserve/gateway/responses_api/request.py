"""Reads the body of a request to /v1/responses."""

from typing import Any

from ...runtime.api.options import AS_MUCH_AS_FITS
from ...runtime.api.results import ModelInfo
from ..bodies import ResponsesBody, validated
from ..encoding import encoded
from ..errors import too_large
from ..fields import HINTS, Json, Lacking, present, screened, string, unsupported
from ..formats import FORMAT_FIELDS, set_format
from ..limits import MAX_REPEATED_BYTES
from ..requests import Choice, Completion
from ..settings import SHARED_FIELDS, Settings, check_wants_tokens, read_settings
from ..tools import TOOL_FIELDS, check_is_function, offered, set_tools
from .items import History

_FIELDS = {
    *(HINTS | SHARED_FIELDS | FORMAT_FIELDS | TOOL_FIELDS),
    *ResponsesBody.model_fields,
    *("input", "max_output_tokens", "text", "reasoning", "stream_options"),
    *("max_tool_calls", "storage_routing", "access_programs", "image"),  # These only tune what we do not have.
}
_CHATS_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
_LACKING: Lacking = {
    **dict.fromkeys(_CHATS_FIELDS, ()),
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "background_options": ({},),
    "context_management": ([],),
    "moderation": (),
    "truncation": ("disabled",),
}
_ADVICE = {
    **{theirs: f"On this route, send {ours}." for theirs, ours in _CHATS_FIELDS.items()},
    **dict.fromkeys(("previous_response_id", "conversation"), "Nothing is stored, so send the whole history as input."),
    "prompt": "Nothing is stored, so send the text as instructions.",
    "background": "Nothing is stored, so wait for the answer, or stream it.",
    "truncation": "Leave out the oldest items yourself.",
}
_LOGPROBS = "message.output_text.logprobs"
# The others ask for more about items that no answer of ours has. Reasoning comes as plain text, which can be replayed.
_INCLUDABLE = (
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url", "file_search_call.results"),
    *("web_search_call.results", "web_search_call.action.sources", "code_interpreter_call.outputs"),
    "computer_call_output.output.image_url",
)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_FUNCTION_LACKING: Lacking = {"defer_loading": (False,), "allowed_callers": (["direct"],)}
_REASONING_LACKING: Lacking = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}


def read_request(body: object, info: ModelInfo | None = None) -> tuple[Completion, Json]:
    """The chat to run, and the fields that its response repeats."""
    given = screened(body, _FIELDS, _LACKING, advice=_ADVICE)
    read = validated(ResponsesBody, given)
    screened(given.get("stream_options", {}), ("include_obfuscation", "include_usage"), where="stream_options")
    text = screened(given.get("text", {}), ["format"], {"verbosity": ("medium",)}, "text")
    # The reasoning is returned in full, whatever summary is asked for.
    reasoning = screened(
        given.get("reasoning", {}), ("effort", "summary", "generate_summary"), _REASONING_LACKING, "reasoning"
    )
    history = History(read.instructions, given.get("input"))
    effort = {"reasoning_effort": reasoning["effort"]} if "effort" in reasoning else {}
    settings = read_settings(given | effort, info)
    settings.names |= history.names | {"reasoning_effort": "reasoning.effort"}
    settings.set("max_tokens", given.get("max_output_tokens", AS_MUCH_AS_FITS), "max_output_tokens")
    check_wants_tokens(settings)
    set_format(settings, given, text.get("format"), "text.format")
    _set_tools(settings, given)
    _set_logprobs(settings, read)
    chat = Completion(
        chat=True,
        model=read.model,
        choices=[Choice(history.messages, settings.options, "")],
        n=1,
        stream=read.stream,
        final_usage=True,
        running_usage=False,
        names=settings.names,
        logprobs="logprobs" in settings.options,
        needs_order={"logprobs", "tools"} <= settings.options.keys(),
    )
    repeated = {
        "instructions": read.instructions,
        "max_output_tokens": given.get("max_output_tokens"),
        "metadata": read.metadata,
        "parallel_tool_calls": read.parallel_tool_calls,
        "reasoning": {"effort": reasoning.get("effort"), "summary": None},
        "temperature": settings.options["temperature"],
        "text": {"format": text.get("format", {"type": "text"})},
        "tool_choice": given.get("tool_choice", "auto"),
        "tools": given.get("tools", []),
        "top_logprobs": read.top_logprobs,
        "top_p": settings.options.get("top_p", 1),
    }
    _check_repeatable(repeated)
    return chat, repeated


def _check_repeatable(repeated: Json) -> None:
    """A stream has these fields three times over. The instructions are bounded by the model's context."""
    sizes = {name: len(encoded(repeated[name])) for name in ("metadata", "text", "tool_choice", "tools")}
    if sum(sizes.values()) > MAX_REPEATED_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        raise too_large(
            f"{name} takes {sizes[name]} bytes, but the fields that a response repeats may take "
            f"{MAX_REPEATED_BYTES} in all. Shorten it.",
            name,
        )


def _set_tools(settings: Settings, given: Json) -> None:
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(offered(given.get("tools", []), "tools"))]
    choice = {"tool_choice": _tool_choice(given["tool_choice"])} if "tool_choice" in given else {}
    set_tools(settings, given | {"tools": tools} | choice)
    settings.names |= {f"tools[{index}].function": f"tools[{index}]" for index in range(len(tools))}


def _tool(tool: object, where: str) -> Json:
    check_is_function(tool, where)
    given = screened(tool, ("type", "output_schema", *_FUNCTION_FIELDS), _FUNCTION_LACKING, where)
    return {"type": "function", "function": {name: given[name] for name in _FUNCTION_FIELDS if name in given}}


def _tool_choice(choice: object) -> Any:
    if isinstance(choice, str):
        return choice
    if present(choice, "tool_choice").get("type") != "allowed_tools":
        return _named(choice, "tool_choice")
    given = screened(choice, ("type", "mode", "tools"), where="tool_choice")
    allowed = offered(given.get("tools"), "tool_choice.tools")
    tools = [_named(tool, f"tool_choice.tools[{index}]") for index, tool in enumerate(allowed)]
    return {"type": "allowed_tools", "allowed_tools": {"mode": given.get("mode", "auto"), "tools": tools}}


def _named(tool: object, where: str) -> Json:
    check_is_function(tool, where)
    return {"type": "function", "function": {"name": string(present(tool, where), "name", where)}}


def _set_logprobs(settings: Settings, read: ResponsesBody) -> None:
    for name in read.include:
        if name not in _INCLUDABLE:
            raise unsupported("include", name, f"Leave it out, or ask for {_LOGPROBS}.")
    if read.top_logprobs or _LOGPROBS in read.include:
        settings.set("logprobs", read.top_logprobs, "top_logprobs" if read.top_logprobs else "include")
