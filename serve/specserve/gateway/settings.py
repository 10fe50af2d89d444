"""The client's options for one request, gathered from the fields that all the generating routes share."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ..runtime.api.options import AS_MUCH_AS_FITS, GRAMMAR_OPTIONS, OPTIONS, Options
from ..runtime.api.results import ModelInfo
from .fields import Json, invalid

# The API spells these differently, or on some routes only, so each has a reader of its own.
_READ_APART = {*GRAMMAR_OPTIONS, "logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls"}
_SAME_NAME = [name for name, option in OPTIONS.items() if not option.advanced and name not in _READ_APART]
_TEMPLATE_SWITCHES = ["add_generation_prompt", "continue_final_message"]
_CALLER_FIELDS = ("cache_salt", "prompt_cache_key", "safety_identifier", "user")
SHARED_FIELDS = frozenset({*_SAME_NAME, *_TEMPLATE_SWITCHES, *_CALLER_FIELDS, "ignore_eos"})

_MODELS_OWN = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass
class Settings:
    options: Json = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # the field behind an option, where that has another name

    def set(self, option: str, value: Any, source: str) -> None:
        self.options[option] = value
        self.names[option] = source


def honours(info: ModelInfo | None, option: str) -> bool:
    return info is not None and option in (info.options or ())


def read_settings(given: Json, info: ModelInfo | None) -> Settings:
    """What the request leaves out is the model's own default, or else OpenAI's."""
    options: Json = {"temperature": 1, "max_tokens": AS_MUCH_AS_FITS} | _models_own(info) | plain_options(given)
    if options.get("top_k") == -1:  # vLLM's "no cut"
        del options["top_k"]
    if options.get("top_p") == 0:  # For OpenAI that is greedy, and for our client it is no cut.
        options["top_k"] = 1
    if isinstance(stop := options.get("stop"), (str, list)):
        options["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if "seed" in options:
        options["seed"] %= 2**64
    if (options.get("presence_penalty") or options.get("frequency_penalty")) and honours(info, "penalize_prompt"):
        options["penalize_prompt"] = False
    # A server that cannot keep callers apart gets only the request's own `cache_salt`, which it refuses.
    if honours(info, "cache_salt") and not given.keys().isdisjoint(_CALLER_FIELDS):
        options["cache_salt"] = _callers_salt(given)
    settings = Settings(options)
    if given.get("ignore_eos"):
        settings.set("end_id", -1, "ignore_eos")
    return settings


def check_wants_tokens(settings: Settings) -> None:
    """Only /v1/completions can score a prompt and write nothing."""
    if (limit := settings.options["max_tokens"]) == 0:
        raise invalid(settings.names.get("max_tokens", "max_tokens"), limit, "a whole number from 1")


def plain_options(given: Json) -> Json:
    """The fields that are options under the same name, less those that ask for nothing."""
    options = {name: given[name] for name in (*_SAME_NAME, *_TEMPLATE_SWITCHES) if name in given}
    if options.get("logit_bias") == {}:  # A backend without biases would refuse even an empty map.
        del options["logit_bias"]
    if options.get("add_generation_prompt") is True and not options.get("continue_final_message"):
        del options["add_generation_prompt"]
    return options


def _callers_salt(given: Json) -> str:
    """Two requests get the same salt only if they agree in every field that can name a caller."""
    Options(cache_salt=given.get("cache_salt"))  # Once it is hashed, the server cannot check it.
    return hashlib.sha256(json.dumps([given.get(name) for name in _CALLER_FIELDS]).encode()).hexdigest()


def _models_own(info: ModelInfo | None) -> Json:
    defaults = (info and info.generation_defaults) or {}
    return {
        name: OPTIONS[name].type.python_type(defaults[name])
        for name in _MODELS_OWN
        if name in defaults and honours(info, name)
    }
