"""Config features that change what a decoder computes. A backend either implements each or refuses it by name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import RecipeError
from .architecture import family_of
from .families import FAMILIES, decoder_config
from .model_plan import ModelPlan

# For each key, the values with which it leaves the computation as in a plain Llama.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("gelu_pytorch_tanh",),  # Gemma's
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "clip_qkv": (),
    "no_rope_layers": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}


@dataclass(frozen=True)
class Refusal:
    """Why a backend cannot run a checkpoint, whatever the recipe says."""

    reason: str  # it follows the model's name, as in "has mlp_bias, which ..."
    fix: str = ""


def unimplemented(feature: str, backend: str) -> Refusal:
    return Refusal(f"has {feature}, which the {backend} backend does not implement")


def unreadable(model: ModelPlan, backend: str, families: Collection[str]) -> Refusal | None:
    """Return a refusal if the model is not of one of the backend's families, or if its config cannot be read."""
    if family_of(model.checkpoint.config) not in families:
        return Refusal(
            f"is a {model.checkpoint.architecture}, which the {backend} backend does not implement",
            f"It runs {', '.join(FAMILIES[family].class_name for family in families)}.",
        )
    try:
        model.architecture  # noqa: B018
    except RecipeError as error:
        return Refusal(f"cannot be read: {str(error).rstrip('.')}")
    return None


def unusual_keys(config: dict[str, Any], keys: Collection[str] = tuple(_NEUTRAL)) -> Iterator[str]:
    for key in keys:
        if config.get(key) is not None and config[key] not in _NEUTRAL[key]:
            yield f"{key} = {str(config[key])[:80]}"


def unusual_features(model: ModelPlan, implemented: Collection[str] = ()) -> Iterator[str]:
    """Describe each way in which the model differs from a plain Llama, apart from its rope and `implemented` keys."""
    config, shape = decoder_config(model.checkpoint.config), model.architecture
    yield from unusual_keys(config, [key for key in _NEUTRAL if key not in implemented])
    if "auto_map" not in implemented and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        yield "model code of its own (auto_map)"
    for kind in sorted(set(config.get("layer_types") or ()) - {"full_attention"}):
        if kind != "sliding_attention" or not any(shape.windows):
            yield f"layer_types = {kind}"
    if shape.family == "llama" and config.get("sliding_window"):
        yield f"sliding_window = {config['sliding_window']} on a Llama"
    # The attention kernels cannot handle either of these shapes.
    if shape.head_size % 16:
        yield f"head_dim = {shape.head_size} (not a multiple of 16)"
    if shape.heads % shape.kv_heads:
        yield f"num_key_value_heads = {shape.kv_heads} (not a divisor of its {shape.heads} heads)"
