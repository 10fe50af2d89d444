"""Reads the body of a completion request. Every field is honoured, or refused by name."""

from dataclasses import dataclass, field
from typing import Any

from ..client import Prompt
from ..runtime.api.errors import brief
from ..runtime.api.options import GRAMMAR_OPTIONS
from ..runtime.api.results import ModelInfo
from ..runtime.api.wire import MAX_CHOICES as MAX_CHOICES
from .bodies import ChatBody, StreamOptions, TextBody, validated
from .errors import ApiError
from .fields import HINTS, Json, Lacking, screened
from .formats import FORMAT_FIELDS, set_format
from .settings import SHARED_FIELDS, Settings, check_wants_tokens, read_settings
from .tools import LEGACY_TOOL_FIELDS, NO_CALL_NEEDED, TOOL_FIELDS, set_legacy_tools, set_tools

_TEXT_TOKENS = 16  # OpenAI's default for `max_tokens` on /v1/completions
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_FIELDS = HINTS | SHARED_FIELDS | FORMAT_FIELDS | TOOL_FIELDS | LEGACY_TOOL_FIELDS | {"response_format"}
_LACKING: Lacking = {
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "prediction": (),
    "web_search_options": (),
    # vLLM's.
    "length_penalty": (1,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "prompt_logprobs": (),
}
_ONLY_FOR_CHAT: Lacking = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": NO_CALL_NEEDED,
    "function_call": NO_CALL_NEEDED,
    "top_logprobs": (0,),
    "reasoning_effort": ("none",),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
_ADVICE = dict.fromkeys(_ONLY_FOR_CHAT, "It is only for /v1/chat/completions.") | {
    "prompt_logprobs": "Send echo and logprobs to /v1/completions."
}


@dataclass(frozen=True)
class Choice:
    prompt: Prompt
    options: dict[str, Any]
    lead: str  # the prompt, if it is to be echoed


@dataclass(frozen=True)
class Completion:
    chat: bool
    model: str | None
    choices: list[Choice]
    n: int  # choices for each prompt
    stream: bool
    final_usage: bool
    running_usage: bool
    names: dict[str, str] = field(default_factory=dict)  # the request's own words for options, for errors
    echo: bool = False
    logprobs: bool = False
    legacy_functions: bool = False
    needs_order: bool = False  # Even a whole answer is read as a stream, which shows where its calls lie in its text.


def read_completion(body: object, chat: bool, info: ModelInfo | None = None) -> Completion:
    kind = ChatBody if chat else TextBody
    lacking = _LACKING if chat else {**_LACKING, **_ONLY_FOR_CHAT}
    given = screened(body, {*_FIELDS, *kind.model_fields}, lacking, advice=_ADVICE)
    read = validated(kind, given)
    if unknown := read.stream_options.keys() - StreamOptions.model_fields.keys():
        raise ApiError(400, f"stream_options has {brief(min(unknown))}, which is not supported.", "stream_options")
    streaming = validated(StreamOptions, read.stream_options)
    if chat and read.echo:
        raise ApiError(400, "echo is only for /v1/completions. Leave it out.", "echo", "unsupported_parameter")
    prompts = [given["messages"]] if chat else _prompts(given["prompt"])
    if not 1 <= read.n * len(prompts) <= MAX_CHOICES:
        raise ApiError(
            400, f"n is {read.n} for {len(prompts)} prompts, but a request makes 1 to {MAX_CHOICES} choices.", "n"
        )
    settings = read_settings(given, info)
    if read.max_completion_tokens is not None:
        settings.set("max_tokens", read.max_completion_tokens, "max_completion_tokens")
    if chat:
        check_wants_tokens(settings)
    set_format(settings, given, given.get("response_format"), "response_format")
    set_tools(settings, given)
    legacy_functions = set_legacy_tools(settings, given)
    _set_logprobs(settings, given, chat)
    if not chat:
        # OpenAI has no structured output on this route, and its default would break nearly every such answer.
        if given.keys().isdisjoint(_LIMIT_FIELDS) and settings.options.keys().isdisjoint(GRAMMAR_OPTIONS):
            settings.options["max_tokens"] = _TEXT_TOKENS
        if info and info.max_seq_len and settings.options["max_tokens"] != 0:
            _check_fit(prompts, info.max_seq_len - 1)
        prompts = [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]
    return Completion(
        chat=chat,
        model=read.model,
        choices=[_choice(prompt, settings.options, index, read.echo) for prompt in prompts for index in range(read.n)],
        n=read.n,
        stream=read.stream,
        final_usage=bool(streaming.include_usage),
        running_usage=bool(streaming.continuous_usage_stats),
        names=settings.names,
        echo=read.echo,
        logprobs="logprobs" in settings.options,
        legacy_functions=legacy_functions,
    )


def _set_logprobs(settings: Settings, given: Json, chat: bool) -> None:
    wanted, alternatives = given.get("logprobs", False), given.get("top_logprobs", 0)
    if wanted is False:  # A logprobs of 0 equals False, but asks for the chosen tokens' log probabilities.
        if alternatives:
            raise ApiError(
                400, f"top_logprobs is {alternatives}, which needs logprobs. Set it to true.", "top_logprobs"
            )
        return
    settings.set("logprobs", alternatives if chat else wanted, "logprobs")
    if given.get("echo"):
        settings.set("prompt_logprobs", wanted, "echo")


def _prompts(prompt: Any) -> list[Any]:
    """Each is a text, or a list of token ids."""
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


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


def _choice(prompt: Any, options: Json, index: int, echo: bool) -> Choice:
    if "seed" in options:
        options = options | {"seed": (options["seed"] + index) % 2**64}
    if isinstance(prompt, tuple):  # Only the server can spell it, so `echo.with_leads` asks for its lead.
        return Choice("", options | {"input_ids": prompt}, "")
    return Choice(prompt, options, prompt if echo else "")
