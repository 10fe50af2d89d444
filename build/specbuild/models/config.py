"""Checks and normalizes a config.json, so that every backend reads the same model from it.

`FAMILIES` lists the decoders whose configs we read in full. Each backend that builds engines takes some of them.

transformers 5 moved or renamed several keys, and it still reads the older ones. transformers 4 and TensorRT-LLM read
only the older ones, and silently take a default where one is absent. So the older spelling is the one filled in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specserve.runtime.api.errors import brief

from ..errors import RecipeError


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: dict[str, Any]  # what its configuration class in transformers assumes for a key that is left out


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_QWEN2_EXPERTS = {
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

# The keys are the config's model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "mixtral": Family(
        "MixtralForCausalLM",
        {**_MISTRAL, "num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    ),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _QWEN | _QWEN2_EXPERTS | {"num_key_value_heads": 16}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN | _QWEN3_EXPERTS | {"num_key_value_heads": 4}),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        {**_GEMMA, "max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "granite": Family("GraniteForCausalLM", {"max_position_embeddings": 2048, "attention_multiplier": 1.0}),
}
QWEN3_5_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
GEMMAS = ("gemma2", "gemma3_text")


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.defaults, **config} if family else config


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the decoder alone. From 4B up, Gemma 3 nests it beside a vision tower, which we do not need."""
    if config.get("model_type") != "gemma3" or not config.get("text_config"):
        return config
    return {**config["text_config"], "model_type": "gemma3_text", "architectures": [FAMILIES["gemma3_text"].class_name]}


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
    **dict.fromkeys(("original_max_position_embeddings", "vocab_size"), _COUNT),
}
# These rules apply only to the families that we read in full, since other models use the same names differently.
_OUR_FAMILIES = {
    **dict.fromkeys(("rms_norm_eps", "attention_multiplier", "logits_scaling"), _POSITIVE),
    **dict.fromkeys(("rope_theta", "rope_local_base_freq"), _or_null(_POSITIVE)),
    **dict.fromkeys(("sliding_window", "sliding_window_pattern", "_sliding_window_pattern"), _COUNT),
    **dict.fromkeys(("max_position_embeddings", "max_window_layers"), _COUNT),
}


def check_types(config: dict[str, Any], name: str, in_full: bool = False) -> None:
    rules = _ANY_MODEL | (_OUR_FAMILIES if in_full or str(config.get("model_type")) in FAMILIES else {})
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


def normalize_config(stored: Config, name: str) -> Config:
    """Check a config's types and fill in the older spellings. Doing it a second time changes nothing."""
    config = dict(stored)
    check_types(config, name)
    if config.get("text_config"):
        config["text_config"] = normalize_config(config["text_config"], name)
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
