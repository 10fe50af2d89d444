"""Turns the fields that all the generating routes share into the client's options."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ..runtime.api.options import AS_MUCH_AS_FITS, GRAMMAR_OPTIONS, OPTIONS, Options
from ..runtime.api.results import ModelInfo

Json = dict[str, Any]

# The APIs spell these options differently, or have them on some routes only, so each route reads them itself.
_READ_BY_ROUTES = {*GRAMMAR_OPTIONS, "logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls"}
_READ_BY_ROUTES |= {"prediction", "adapter"}  # `model` names the adapter.
_SAME_NAME = [name for name, option in OPTIONS.items() if not option.advanced and name not in _READ_BY_ROUTES]
_SAME_NAME += ["add_generation_prompt", "continue_final_message"]
_CALLER_FIELDS = ("cache_salt", "prompt_cache_key", "safety_identifier", "user")
SHARED_FIELDS = frozenset({*_SAME_NAME, *_CALLER_FIELDS})

# A checkpoint's generation_config.json may give defaults for these.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass
class Settings:
    """The client's options for one request. The client checks their values."""

    options: Json = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)  # For errors, this has the field behind each renamed option.

    def set(self, option: str, value: Any, source: str) -> None:
        self.options[option] = value
        self.fields[option] = source


def supports(info: ModelInfo, option: str) -> bool:
    return option in (info.options or ())


def read_settings(given: Json, info: ModelInfo) -> Settings:
    """A field that the request leaves out gets the model's own default, or else OpenAI's."""
    options: Json = {"temperature": 1, "max_tokens": AS_MUCH_AS_FITS} | _model_defaults(info) | plain_options(given)
    if options.get("top_k") == -1:  # In vLLM, this means no limit.
        del options["top_k"]
    if options.get("top_p") == 0:  # OpenAI takes this to mean greedy, whereas our client takes it to mean no limit.
        options["top_k"] = 1
    if isinstance(stop := options.get("stop"), (str, list)):
        options["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if "seed" in options:
        options["seed"] %= 2**64
    if (options.get("presence_penalty") or options.get("frequency_penalty")) and supports(info, "penalize_prompt"):
        options["penalize_prompt"] = False
    # A server that cannot keep callers apart gets only the request's own `cache_salt`, which it refuses.
    if supports(info, "cache_salt") and not given.keys().isdisjoint(_CALLER_FIELDS):
        options["cache_salt"] = _callers_salt(given)
    settings = Settings(options)
    if given.get("ignore_eos"):
        settings.set("end_id", -1, "ignore_eos")
    return settings


def plain_options(given: Json) -> Json:
    """The fields that are options of the same name, without those that ask for nothing."""
    options = {name: given[name] for name in _SAME_NAME if name in given}
    if options.get("logit_bias") == {}:  # A backend without biases would refuse even an empty map.
        del options["logit_bias"]
    if options.get("add_generation_prompt") is True and not options.get("continue_final_message"):
        del options["add_generation_prompt"]
    return options


def _callers_salt(given: Json) -> str:
    """Two requests get the same salt only if they agree in every field that can name a caller."""
    Options(cache_salt=given.get("cache_salt"))  # Once it is hashed, the server cannot check it.
    return hashlib.sha256(json.dumps([given.get(name) for name in _CALLER_FIELDS]).encode()).hexdigest()


def _model_defaults(info: ModelInfo) -> Json:
    defaults = info.generation_defaults or {}
    names = (name for name in _SAMPLING if name in defaults and supports(info, name))
    return {name: OPTIONS[name].type.python_type(defaults[name]) for name in names}
