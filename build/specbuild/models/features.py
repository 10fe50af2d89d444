"""Features of a model that change what it computes. A backend either implements each one or refuses it by name."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import Finding, RecipeError
from .architecture import Architecture, family_of, rope_parameters
from .config import FAMILIES, GEMMAS, decoder_config, with_defaults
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

_STATE_KEYS = re.compile(r"(ssm_)?state_size|mamba_d_state|lru_width|linear_(conv_kernel_dim|attn_config)|conv_L_cache")
_STATE_NAMES = re.compile(r"mamba|rwkv|xlstm|recurrent|linear_attention|^conv$|^hybrid(_sliding)?$")
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_BY_BATCH = "once a batch passes {} tokens, so answers would depend on one another"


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
    shape = model.architecture
    yield from unusual_settings(decoder_config(model.checkpoint.config), shape, implemented)
    yield from unusual_heads(shape.heads, shape.kv_heads, shape.head_size)


def unusual_settings(config: dict[str, Any], shape: Architecture, implemented: Collection[str]) -> Iterator[str]:
    """`implemented` may also name kinds of layer."""
    yield from unusual_keys(config, [key for key in _NEUTRAL if key not in implemented])
    if "auto_map" not in implemented and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        yield "model code of its own (auto_map)"
    for kind in sorted(set(config.get("layer_types") or ()) - {"full_attention", *implemented}):
        if kind != "sliding_attention" or not any(shape.windows):
            yield f"layer_types = {kind}"
    if shape.family == "llama" and config.get("sliding_window"):
        yield f"sliding_window = {config['sliding_window']} on a Llama"


def unusual_heads(heads: int, kv_heads: int, size: int) -> Iterator[str]:
    """No attention kernel of ours or of TensorRT-LLM's handles these."""
    if size % 16:
        yield f"head_dim = {size} (not a multiple of 16)"
    if heads % kv_heads:
        yield f"num_key_value_heads = {kv_heads} (not a divisor of its {heads} heads)"


def recurrent_state(config: dict[str, Any]) -> str | None:
    """The key or the name that shows that some layers keep a recurrent state, if any do."""
    names = [config.get("model_type"), *(config.get("layer_types") or ())]
    signs = [key for key, value in config.items() if value and _STATE_KEYS.fullmatch(key)]
    return next(iter(signs + [str(name) for name in names if _STATE_NAMES.search(str(name))]), None)


def not_a_decoder(model: ModelPlan) -> Iterator[Refusal]:
    """Refuse a checkpoint that cannot continue a text by itself, on any backend."""
    checkpoint, what = model.checkpoint, f"is a {model.checkpoint.architecture}"
    config = checkpoint.text_config
    if str(checkpoint.config.get("model_type")).endswith("_assistant"):
        yield Refusal(
            f"{what}, which reads its target's KV cache and cannot run as a model of its own",
            "Name it in draft.model, with `method: mtp`.",
        )
    elif config.get("is_encoder_decoder") or (
        config.get("architectures") and not config.get("auto_map") and not checkpoint.architecture.endswith(_CAUSAL)
    ):
        yield Refusal(f"{what}, which is not a causal language model", "Choose a decoder-only model with its head.")


def has_untrusted_code(model: ModelPlan) -> bool:
    return bool(model.checkpoint.config.get("auto_map")) and not model.spec.trust_remote_code


def check_longrope(model: ModelPlan, when: str = _BY_BATCH) -> Iterator[Finding]:
    config = with_defaults(model.checkpoint.text_config)
    rope = rope_parameters(config)
    switch = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
    if model.role == "target" and rope["rope_type"] == "longrope" and switch and model.max_seq_len > switch:
        yield Finding(
            "error",
            f"The {model.label} changes its rotary frequencies {when.format(switch)}.",
            f"Set limits.max_seq_len to {switch} or less; it is {model.max_seq_len}.",
        )


def check_window(model: ModelPlan, runner: str) -> Iterator[Finding]:
    """TensorRT-LLM applies sliding windows only for Gemma. For other families it ignores them."""
    if family_of(model.checkpoint.config) in (None, *GEMMAS):
        return
    if windows := [window for window in model.architecture.windows if window and window < model.max_seq_len]:
        yield Finding(
            "error",
            f"The {model.label} has sliding_window = {windows[0]}, which {runner} would not apply.",
            f"Set max_seq_len to {windows[0]} or less; it is {model.max_seq_len}. `backend: torch` applies it.",
        )
