"""Checks and normalizes a config.json, so that every backend reads the same model from it.

transformers 5 moved or renamed several keys, and it still reads the older ones. transformers 4 and
TensorRT-LLM read only the older ones, and silently take a default where one is absent. So the
older spelling is the one that is filled in.
"""

from collections.abc import Callable
from typing import Any

from specserve.runtime.api.errors import brief

from ..errors import RecipeError
from .families import FAMILIES

Config = dict[str, Any]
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
# These rules apply only to the families that we read in full, since other models use the same names differently.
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
            raise bad_value(key, config[key], name, kind)


def bad_value(key: str, value: object, name: str, expected: str) -> RecipeError:
    return RecipeError(f"{key} is {brief(value)} in the config.json of {name}; it must be {expected}.")


_SHARED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")  # these stand beside rope_scaling, not in it
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OWN_KEYS = {"gpt_neox": _NEOX_KEYS, "gpt_neox_japanese": _NEOX_KEYS, "qwen3_moe": {"num_local_experts": "num_experts"}}
# For models whose sliding layers have a rope of their own: the keys of the full layers' base, and of theirs.
_LAYER_BASES = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", None),
}


def settle_config(stored: Config, name: str) -> Config:
    """Check a config's types and fill in the older spellings. Doing it a second time changes nothing."""
    config = dict(stored)
    check_types(config, name)
    if config.get("text_config"):
        config["text_config"] = settle_config(config["text_config"], name)
    if rope := config.get("rope_parameters"):
        by_layer = any(isinstance(value, dict) for value in rope.values())
        config = _with_layer_ropes(config) if by_layer else _with_rope(config, rope)
    for newer, older in _OWN_KEYS.get(str(config.get("model_type")), {}).items():
        if newer in config:
            config.setdefault(older, config[newer])
    return _with_longrope(config) if config.get("model_type") == "phi3" else _with_yarn_context(config)


def rope_type(scaling: Config | None) -> str:
    return str((scaling or {}).get("rope_type") or (scaling or {}).get("type") or "default")


def _with_rope(config: Config, rope: Config) -> Config:
    """Where a file has both spellings, the one that transformers 5 would take is kept."""
    scaling = dict(config.get("rope_scaling") or rope)
    shared = {key: scaling.pop(key, None) or config.get(key) or rope.get(key) for key in _SHARED_ROPE_KEYS}
    settled = config | {key: value for key, value in shared.items() if value is not None}
    if scaling.keys() - {"rope_type", "type"} or rope_type(scaling) != "default":
        settled["rope_scaling"] = scaling
    return settled


def _with_layer_ropes(config: Config) -> Config:
    if config.get("model_type") not in _LAYER_BASES:
        return config  # transformers 4 refuses this model altogether, so it cannot misread the config.
    full_key, sliding_key = _LAYER_BASES[config["model_type"]]
    full, sliding = (config["rope_parameters"].get(f"{kind}_attention") or {} for kind in ("full", "sliding"))
    settled = _with_rope(config, full)
    settled |= {
        key: rope["rope_theta"]
        for key, rope in ((full_key, full), (sliding_key, sliding))
        if key and "rope_theta" in rope
    }
    if sliding_key == "rope_local_base_freq" and rope_type(sliding) == "default":
        del settled["rope_parameters"]  # The older keys now hold the same settings, and the LLM API refuses this form.
    return settled


def _with_longrope(config: Config) -> Config:
    """Phi-3 has three names for its one kind of scaling, and transformers 4 allows it exactly three keys."""
    scaling = dict(config.get("rope_scaling") or {})
    if rope_type(scaling) not in ("longrope", "su", "yarn"):
        return config
    scaling.pop("rope_type", None)
    if original := scaling.pop("original_max_position_embeddings", None):
        config = {"original_max_position_embeddings": original} | config
    return config | {"rope_scaling": scaling | {"type": "longrope"}}


def _with_yarn_context(config: Config) -> Config:
    """Extend max_position_embeddings by YaRN's factor. Model cards do not, but TensorRT-LLM's rope table ends there."""
    scaling, positions = config.get("rope_scaling") or {}, config.get("max_position_embeddings")
    original = config.get("original_max_position_embeddings") or scaling.get("original_max_position_embeddings")
    original, factor = original or positions, scaling.get("factor")
    if rope_type(scaling) != "yarn" or not all(isinstance(n, (int, float)) for n in (original, factor, positions)):
        return config
    return config | {
        "max_position_embeddings": max(positions, int(original * factor)),  # type: ignore[type-var, operator]
        # TensorRT-LLM would guess at the original length, and its Qwen2 reads only `type`.
        "rope_scaling": scaling | {"type": "yarn", "original_max_position_embeddings": original},
    }
