"""Reads the body of a completion request. Every field is honoured, or refused by name."""

import difflib
from dataclasses import dataclass
from typing import Any

from ..client import Prompt
from ..runtime.errors import brief
from .errors import ApiError

MAX_CHOICES = 32  # prompts times n

_AS_MUCH_AS_FITS = 2**31 - 1
_OPTIONS = ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_OWN_OPTIONS = ("top_k", "min_tokens", "repetition_penalty", "draft_tokens")
_READ = {"model", "n", "stream", "stream_options", "max_tokens", "max_completion_tokens", "ignore_eos"}
# They describe the caller, or hint at something that cannot change the answer.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# What we lack, and the values that ask for none of it.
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
    _refuse_unsupported(given, {"messages"} if chat else {"prompt", "echo"})
    streaming = _typed(given, "stream_options", dict, {})
    if unknown := streaming.keys() - {"include_usage", "continuous_usage_stats", "include_obfuscation"}:
        raise ApiError(400, f"stream_options has {brief(min(unknown))}, which is not supported.", "stream_options")
    options, n, echo = _options(given, chat), _typed(given, "n", int, 1), _typed(given, "echo", bool, False)
    prompts = [_messages(given.get("messages"))] if chat else _prompts(given.get("prompt"))
    if not 1 <= n * len(prompts) <= MAX_CHOICES:
        raise ApiError(
            400, f"n is {n} for {len(prompts)} prompts, but a request makes 1 to {MAX_CHOICES} choices.", "n"
        )
    return Completion(
        chat=chat,
        model=_typed(given, "model", str, None),
        choices=[_choice(prompt, options, index, echo) for prompt in prompts for index in range(n)],
        n=n,
        stream=_typed(given, "stream", bool, False),
        final_usage=_typed(streaming, "include_usage", bool, False),
        running_usage=_typed(streaming, "continuous_usage_stats", bool, False),
    )


def _refuse_unsupported(given: dict[str, Any], own: set[str]) -> None:
    known = {*_OPTIONS, *_OWN_OPTIONS, *_READ, *_LABELS, *own}
    for name, value in given.items():
        if name in _NEUTRAL:
            # A number of 0 for logprobs does ask for some.
            if value not in _NEUTRAL[name] or (name == "logprobs" and value is not False):
                raise ApiError(
                    400, f"{name} is {brief(value)}, which is not supported. Leave it out.", name, "unsupported_value"
                )
        elif name not in known and (name, value) != ("echo", False):
            near = difflib.get_close_matches(name[:60], known, n=1)
            hint = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise ApiError(400, f"{brief(name)} is not a supported field. {hint}", name[:60], "unsupported_parameter")


def _typed(fields: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    if fields.get(name) is not None and type(fields[name]) is not kind:
        noun = {dict: "an object", int: "a whole number", bool: "true or false", str: "a string"}[kind]
        raise ApiError(400, f"{name} is {brief(fields[name])}, but must be {noun}.", name)
    return default if fields.get(name) is None else fields[name]


def _options(given: dict[str, Any], chat: bool) -> dict[str, Any]:
    options = {"temperature": 1, **{name: given[name] for name in (*_OPTIONS, *_OWN_OPTIONS) if name in given}}
    options["max_tokens"] = given.get(
        "max_completion_tokens", given.get("max_tokens", _AS_MUCH_AS_FITS if chat else 16)
    )
    if options.get("top_k") == -1:  # vLLM's "no cut"
        del options["top_k"]
    if options.get("top_p") == 0:  # ours is "no cut"
        options["top_k"] = 1
    if isinstance(stop := options.get("stop"), (str, list)):
        options["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if _typed(given, "ignore_eos", bool, False):
        options["end_id"] = -1
    if not -(2**63) <= _typed(given, "seed", int, 0) < 2**64:
        raise ApiError(400, f"seed is {brief(given['seed'])}, but must fit in 64 bits.", "seed")
    return options


def _messages(messages: object) -> list[Any]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ApiError(400, f"messages is {brief(messages)}, but must be a list of objects.", "messages")
    # Clients send back whole replies, whose null fields a chat template would take for tool calls.
    kept = [{key: value for key, value in message.items() if value not in (None, [])} for message in messages]
    return [message | {"role": "system"} if message.get("role") == "developer" else message for message in kept]


def _prompts(prompt: object) -> list[Any]:
    """Each is a text, or a tuple of token ids."""
    listed: list[Any] = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if not all(isinstance(item, (str, list)) for item in listed):
        raise ApiError(400, f"prompt is {brief(prompt)}, but must be a text, token ids, or a list of either.", "prompt")
    return [item if isinstance(item, str) else tuple(item) for item in listed]


def _choice(prompt: Any, options: dict[str, Any], index: int, echo: bool) -> Choice:
    if "seed" in options:
        options = options | {"seed": (options["seed"] + index) % 2**64}
    if not isinstance(prompt, tuple):
        return Choice(prompt, options, prompt if echo else "")
    if echo:
        raise ApiError(400, "echo needs a prompt of text, not of token ids.", "echo")
    return Choice("", options | {"input_ids": prompt}, "")
