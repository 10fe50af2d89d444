"""The config keys by which variants of EAGLE-3 and DFlash compute something else. Each is refused by name."""

from collections.abc import Iterator
from typing import Any

from specserve.runtime.api.errors import brief

from ..architecture import rope_parameters
from ..features import unusual_keys
from ..rope import unsupported_rope
from .recognition import Config

# The keys, and the values under which they change nothing. They may stand at any level of a config.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("next_layer_regular", "is_neox_style"), (True,)),
    **dict.fromkeys(("bias", "parallel_drafting", "attention_sink_bias", "add_swa_attention_sink_bias"), (False,)),
    **dict.fromkeys(
        ("parallel_draft_step", "input_embedding_scale", "output_multiplier", "attention_value_scale"), (1,)
    ),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "n_routed_experts", "backbone_rotary_base"), (0,)),
    **dict.fromkeys(("conv_kernel_size", "use_aux_norm", "use_swa", "zero_centered_gamma", "causal_head"), (0,)),
    **dict.fromkeys(("dspark_target_layer_ids", "query_pre_attn_scalar"), ()),
    **dict.fromkeys(("mrope_section", "quantization_config"), ([], {})),
    "projector_type": ("dflash",),
    "attention_mode": ("gqa",),
}
# These describe the checkpoint or its training, or say what its tensors show too.
_HARMLESS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "model_type", "transformers_version", "return_dict"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("embed_requires_grad", "tie_word_embeddings", "use_cache", "num_anchors", "loss_decay_gamma"),
    *("parallel_draft_heads_num_layers", "num_aux_hidden_states", "num_aux_layers", "has_own_lm_head"),
)


def variant_features(keys: Config, particular: Config, read: set[str]) -> Iterator[str]:
    """`keys` are those of all levels. The `particular` ones are the method's own, so each must be one that we know.

    We implement the keys in `read`.
    """
    unread = {key: value for key, value in keys.items() if key not in read}
    yield from unusual_keys(unread)
    yield from unsupported_rope(rope_parameters(keys))
    for kind in sorted(set(keys.get("layer_types") or ()) - {"full_attention", "sliding_attention"}):
        yield f"layer_types = {brief(kind)}"
    for key, value in unread.items():
        is_unknown = key in particular and key not in _HARMLESS and not key.startswith("_")
        if value not in _NEUTRAL[key] if key in _NEUTRAL else value and is_unknown:
            yield f"{brief(key)} = {brief(value)}"
