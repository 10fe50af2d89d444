"""Reads the body of a completion request. Every field is honoured, or refused by name."""

import difflib
from dataclasses import dataclass
from typing import Any

from ..client import Prompt
from ..runtime.api.errors import brief
from ..runtime.api.options import OPTIONS
from .bodies import Body, ChatBody, StreamOptions, TextBody, validated
from .errors import ApiError

MAX_CHOICES = 32  # prompts times n

_AS_MUCH_AS_FITS = 2**31 - 1
_OPTIONS = [name for name, option in OPTIONS.items() if not option.advanced]
# These fields describe the caller or give a hint. They cannot change the answer, so they are accepted.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# Features that we lack, each with the values that turn it off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "prompt_cache_retention": ("in-memory", "in_memory"),
    # vLLM's.
    "min_p": (0,),
    "length_penalty": (1,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
    "stop_token_ids": ([],),
    "chat_template_kwargs": ({},),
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


def read_completion(body: object, chat: bool) -> Completion:
    if not isinstance(body, dict):
        raise ApiError(400, f"The body is {brief(body)}, but must be a JSON object.")
    given = {name: value for name, value in body.items() if value is not None}
    kind = ChatBody if chat else TextBody
    _refuse_unsupported(given, kind)
    read = validated(kind, given)
    if unknown := read.stream_options.keys() - StreamOptions.model_fields.keys():
        raise ApiError(400, f"stream_options has {brief(min(unknown))}, which is not supported.", "stream_options")
    streaming = validated(StreamOptions, read.stream_options)
    if chat and read.echo:
        raise ApiError(400, "echo is only for /v1/completions. Leave it out.", "echo", "unsupported_parameter")
    prompts = [_messages(given["messages"])] if chat else _prompts(given["prompt"])
    if not 1 <= read.n * len(prompts) <= MAX_CHOICES:
        raise ApiError(
            400, f"n is {read.n} for {len(prompts)} prompts, but a request makes 1 to {MAX_CHOICES} choices.", "n"
        )
    options = _options(given, read, chat)
    return Completion(
        chat=chat,
        model=read.model,
        choices=[_choice(prompt, options, index, read.echo) for prompt in prompts for index in range(read.n)],
        n=read.n,
        stream=read.stream,
        final_usage=bool(streaming.include_usage),
        running_usage=bool(streaming.continuous_usage_stats),
    )


def _refuse_unsupported(given: dict[str, Any], kind: type[Body]) -> None:
    known = {*_OPTIONS, *_LABELS, *kind.model_fields}
    for name, value in given.items():
        if name in _NEUTRAL and name not in known:
            # A logprobs of 0 equals False, but asks for the chosen tokens' log probabilities.
            if value not in _NEUTRAL[name] or (name == "logprobs" and value is not False):
                raise ApiError(
                    400, f"{name} is {brief(value)}, which is not supported. Leave it out.", name, "unsupported_value"
                )
        elif name not in known:
            near = difflib.get_close_matches(name[:60], known, n=1)
            hint = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise ApiError(400, f"{brief(name)} is not a supported field. {hint}", name[:60], "unsupported_parameter")


def _options(given: dict[str, Any], read: Body, chat: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"temperature": 1, "max_tokens": _AS_MUCH_AS_FITS if chat else 16}  # OpenAI's defaults
    options |= {name: given[name] for name in _OPTIONS if name in given}
    if read.max_completion_tokens is not None:
        options["max_tokens"] = read.max_completion_tokens
    if options.get("top_k") == -1:  # vLLM's "no cut"
        del options["top_k"]
    if options.get("top_p") == 0:  # For OpenAI that is greedy, and for our client it is no cut.
        options["top_k"] = 1
    if isinstance(stop := options.get("stop"), (str, list)):
        options["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if read.ignore_eos:
        options["end_id"] = -1
    return options


def _messages(messages: list[dict[str, Any]]) -> list[Any]:
    # Clients send back whole replies, whose null fields a chat template would take for tool calls.
    kept = [{key: value for key, value in message.items() if value not in (None, [])} for message in messages]
    return [message | {"role": "system"} if message.get("role") == "developer" else message for message in kept]


def _prompts(prompt: Any) -> list[Any]:
    """Each is a text, or a tuple of token ids."""
    listed = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    return [item if isinstance(item, str) else tuple(item) for item in listed]


def _choice(prompt: Any, options: dict[str, Any], index: int, echo: bool) -> Choice:
    if "seed" in options:
        options = options | {"seed": (options["seed"] + index) % 2**64}
    if not isinstance(prompt, tuple):
        return Choice(prompt, options, prompt if echo else "")
    if echo:
        raise ApiError(400, "echo needs a prompt of text, not of token ids.", "echo")
    return Choice("", options | {"input_ids": prompt}, "")
