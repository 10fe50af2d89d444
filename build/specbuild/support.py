"""Which checkpoints our engines compute faithfully. Anything else is refused by name."""

from collections.abc import Iterator
from typing import Any

from .architecture import ARCHITECTURES, family_of
from .errors import Finding, RecipeError
from .plan import ModelPlan
from .rope import unsupported_rope

# Keys that change what a model computes, and the values under which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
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
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "clip_qkv": (),
    "no_rope_layers": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "quantization_config": (),
    "compression_config": (),
}
_TORCH = "`backend: torch` runs any causal LM that transformers loads."


def check_support(model: ModelPlan, backend: str) -> Iterator[Finding]:
    config = model.checkpoint.config
    if family_of(config) is None:
        yield Finding(
            "error",
            f"The {model.label} is a {model.checkpoint.architecture}, which the {backend} backend does not implement.",
            f"It runs {', '.join(ARCHITECTURES)}. {_TORCH}",
        )
        return
    try:
        features = list(_unsupported_features(model))
    except RecipeError as error:
        yield Finding("error", str(error))
        return
    for feature in features:
        message = f"The {model.label} has {feature}, which the {backend} backend does not implement."
        yield Finding("error", message, f"Choose a checkpoint without it. {_TORCH}")


def _unsupported_features(model: ModelPlan) -> Iterator[str]:
    config, shape = model.checkpoint.config, model.architecture
    for key, neutral in _NEUTRAL.items():
        if config.get(key) is not None and config[key] not in neutral:
            yield f"{key} = {str(config[key])[:80]}"
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        yield "model code of its own (auto_map)"
    for kind in sorted(set(config.get("layer_types") or ()) - {"full_attention"}):
        if kind != "sliding_attention" or not any(shape.windows):
            yield f"layer_types = {kind}"
    if shape.family == "llama" and config.get("sliding_window"):
        yield f"sliding_window = {config['sliding_window']} on a Llama"
    # The attention kernels require both.
    if shape.head_size % 16:
        yield f"head_dim = {shape.head_size} (not a multiple of 16)"
    if shape.heads % shape.kv_heads:
        yield f"num_key_value_heads = {shape.kv_heads} (not a divisor of its {shape.heads} heads)"
    yield from unsupported_rope(shape.rope)
