"""Checks the types of the config.json values that we compute with, so that a damaged one gets a clear error."""

from collections.abc import Callable
from typing import Any

from specserve.runtime.api.errors import brief

from ..errors import RecipeError
from .families import FAMILIES

_Rule = tuple[str, Callable[[Any], bool]]


def _or_null(rule: _Rule) -> _Rule:
    return rule[0], lambda value: value is None or rule[1](value)


def _list_of(kind: type, noun: str) -> _Rule:
    return _or_null((f"a list of {noun}", lambda value: type(value) is list and all(type(x) is kind for x in value)))


_OBJECT = _or_null(("an object", lambda value: isinstance(value, dict)))
_POSITIVE: _Rule = ("a positive number", lambda value: type(value) in (int, float) and value > 0)
_COUNT = _or_null(("a whole number", lambda value: type(value) is int and value >= 0))

_ANY_MODEL = {
    **dict.fromkeys(("text_config", "rope_parameters", "rope_scaling", "auto_map"), _OBJECT),
    **dict.fromkeys(("architectures", "layer_types"), _list_of(str, "names")),
    "mlp_only_layers": _list_of(int, "layers"),
    "original_max_position_embeddings": _COUNT,
}
# Other models use some of these names in ways of their own.
_OUR_FAMILIES = {
    **dict.fromkeys(("rms_norm_eps", "attention_multiplier", "logits_scaling"), _POSITIVE),
    **dict.fromkeys(("rope_theta", "rope_local_base_freq"), _or_null(_POSITIVE)),
    **dict.fromkeys(("sliding_window", "sliding_window_pattern", "_sliding_window_pattern"), _COUNT),
    **dict.fromkeys(("max_position_embeddings", "max_window_layers"), _COUNT),
}


def check_types(config: dict[str, Any], name: str) -> None:
    rules = _ANY_MODEL | (_OUR_FAMILIES if str(config.get("model_type")) in FAMILIES else {})
    for key, (kind, fits) in rules.items():
        if key in config and not fits(config[key]):
            raise RecipeError(f"{key} is {brief(config[key])} in the config.json of {name}; it must be {kind}.")
