"""Reads a head's config.json, in its original layout or that of speculators, into one description."""

from collections.abc import Iterator
from typing import Any, get_args

from specserve.runtime.api.errors import brief
from specserve.runtime.api.heads import Activation, HeadShape, layer_count

from ...errors import RecipeError, listed
from ..architecture import (
    Architecture,
    inverse_frequencies,
    read_architecture,
    rope_parameters,
    rotary_scale,
    unsupported_rope,
)
from ..config import Config, normalize_config
from ..features import unusual_keys
from ..settings import MOST_LAYERS, Settings, without_nulls
from .recognition import HeadCheckpoint
from .taps import TAP_KEYS, read_taps

_EAGLE_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_SECTIONS = ("dflash_config", "eagle_config")  # In the original layouts, these hold the method's own keys.
_READ_KEYS = (
    "draft_vocab_size",
    "target_hidden_size",
    "block_size",
    "mask_token_id",
    "num_target_layers",
    "hidden_act",
)
_CAUSAL_KEYS = ("is_causal", "causal", "dflash_query_causal")
_NEOX_KEYS = ("is_neox_style", "rope_is_neox_style")
_SINK_KEYS = ("attention_sink_bias", "add_swa_attention_sink_bias")
_BLOCK_KEYS = ("sample_from_anchor", "dspark_bonus_anchor", "sliding_window_non_causal", *_CAUSAL_KEYS)
_METHOD_KEYS = {
    "eagle3": _EAGLE_FLAGS,
    "dflash": _BLOCK_KEYS,
    "dspark": (*_BLOCK_KEYS, *_NEOX_KEYS, *_SINK_KEYS, "markov_rank", "enable_confidence_head"),
}
# A flat config often keeps its target's model_type, though the head's layers are a Llama's.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "phi3")
_LARGEST_HEAD = 1024

# Variants of the methods compute something else, and are refused by these keys at any level of a config. Each key
# has the values with which it changes nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("next_layer_regular", *_NEOX_KEYS), (True,)),
    **dict.fromkeys(("bias", "parallel_drafting", *_SINK_KEYS), (False,)),
    **dict.fromkeys(
        ("parallel_draft_step", "input_embedding_scale", "output_multiplier", "attention_value_scale"), (1,)
    ),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "n_routed_experts", "backbone_rotary_base"), (0,)),
    **dict.fromkeys(("conv_kernel_size", "use_aux_norm", "use_swa", "zero_centered_gamma", "causal_head"), (0,)),
    **dict.fromkeys(("swa_window_size", "query_pre_attn_scalar"), ()),
    **dict.fromkeys(("mrope_section", "quantization_config"), ([], {})),
    "projector_type": ("dflash", "dspark"),
    "markov_head_type": ("vanilla",),
    "attention_mode": ("gqa",),
}
# These keys describe the checkpoint or its training, or repeat what its tensors show.
_HARMLESS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "model_type", "transformers_version", "return_dict"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("embed_requires_grad", "tie_word_embeddings", "use_cache", "num_anchors", "loss_decay_gamma"),
    *("parallel_draft_heads_num_layers", "num_aux_hidden_states", "num_aux_layers", "has_own_lm_head"),
    *("confidence_head_with_markov", "confidence_head_alpha", "dspark_draft_topk"),
)


class HeadConfig:
    def __init__(self, checkpoint: HeadCheckpoint) -> None:
        self._checkpoint, self._name, self._method = checkpoint, checkpoint.name, checkpoint.method
        self._is_flat = checkpoint.layout == "original"
        stored = Settings(without_nulls(checkpoint.config), self._name)
        nested = {"model_type": "qwen3"} | stored.section("transformer_layer_config").values
        layers = stored.values if self._is_flat else nested
        # Given a rope for each kind of layer, speculators uses that of the sliding layers in all of them.
        if rope := Settings(layers, self._name).section("rope_parameters").section("sliding_attention").values:
            layers = layers | {"rope_parameters": rope}
        # The config of its decoder layers, as if they were a language model's.
        self.layers = normalize_config({"model_type": "llama"} | layers, self._name)
        # Some trainers, such as NeMo Automodel, save a head with a copy of its target's config.
        if (count := layer_count(checkpoint.tensor_shapes)) and count != self.layers.get("num_hidden_layers"):
            self.layers["num_hidden_layers"] = count
            if kinds := self.layers.get("layer_types"):
                self.layers["layer_types"] = kinds[:count]
        sections = {key: value for name in _SECTIONS for key, value in stored.section(name).values.items()}
        self._own = Settings(stored.values | sections, self._name)
        self._method_keys = sections if self._is_flat else self._own.values

    @property
    def target_layers(self) -> int | None:
        """The number of layers that the config gives for the head's target, if it gives one."""
        return self._own.number("num_target_layers", 0) or None

    @property
    def target_name(self) -> str | None:
        verifier = self._own.section("speculators_config").section("verifier").values
        return str(verifier.get("name_or_path") or self._own.values.get("target_model_name_or_path") or "") or None

    def shape(self, target_layers: int) -> HeadShape:
        if features := list(self._unimplemented()):
            advice = "which specserve does not implement in a head. Choose another head, or upgrade specserve."
            raise RecipeError(listed(f"{self._name} has {feature}, {advice}" for feature in dict.fromkeys(features)))
        layers = self._architecture()
        assert self._method != "mtp"
        own = self._eagle_flags() if self._method == "eagle3" else self._block(layers)
        return HeadShape(
            method=self._method,
            taps=read_taps(self._checkpoint, target_layers, layers.layers),
            target_hidden_size=self._own.number("target_hidden_size", layers.hidden_size),
            vocab_size=layers.vocab_size,
            draft_vocab_size=self._own.number("draft_vocab_size", layers.vocab_size),
            hidden_size=layers.hidden_size,
            intermediate_size=layers.intermediate_size,
            heads=layers.heads,
            kv_heads=layers.kv_heads,
            head_size=layers.head_size,
            windows=self._windows(layers.layers),
            norm_epsilon=layers.norm_epsilon,
            inverse_frequencies=inverse_frequencies(layers.rope, layers.head_size),
            rotary_scale=rotary_scale(layers.rope),
            activation=self._activation,
            attention_bias=layers.qkv_bias,
            mlp_bias=layers.mlp_bias and self._method == "eagle3",
            qk_norm=self._has_qk_norm(layers),
            **(own | (self._dspark(layers) if self._method == "dspark" else {})),
        )

    @property
    def _activation(self) -> Any:
        named = self.layers.get("hidden_act", "silu")
        return "silu" if named == "swish" else named

    def _unimplemented(self) -> Iterator[str]:
        if self.layers["model_type"] not in ("qwen3", *(_LLAMA_LIKE if self._is_flat else ["llama"])):
            yield f"layers of the model_type {brief(self.layers['model_type'])}"
            return
        if self._activation not in get_args(Activation):
            yield f"hidden_act = {brief(self._activation)}"
        read = {*TAP_KEYS, *_METHOD_KEYS[self._method], *_READ_KEYS}
        keys = self._own.values | self.layers | self._method_keys
        if "sliding_attention" in (keys.get("layer_types") or ()):  # Some heads then repeat their window in these keys.
            read |= {"use_swa", *(["swa_window_size"] * (keys.get("swa_window_size") == keys.get("sliding_window")))}
        yield from _variant_features(keys, self._method_keys, read)
        if "mask_embedding.pt" in self._checkpoint.source.files:
            yield "an embedding of its own for the mask token (mask_embedding.pt)"

    def _architecture(self) -> Architecture:
        """Read the head's layers as a decoder. `_windows` replaces the result's windows, whatever its family."""
        config = self.layers | ({} if self.layers["model_type"] == "qwen3" else {"model_type": "llama"})
        if isinstance(count := config.get("num_hidden_layers"), int) and count > MOST_LAYERS:
            raise self._own.bad_value("num_hidden_layers", count, f"at most {MOST_LAYERS}")
        layers = read_architecture(config, self._name)
        if layers.heads % layers.kv_heads:
            raise self._own.bad_value("num_key_value_heads", layers.kv_heads, f"a divisor of its {layers.heads} heads")
        if layers.head_size % 2 or layers.head_size > _LARGEST_HEAD:
            raise self._own.bad_value("head_dim", layers.head_size, f"an even number up to {_LARGEST_HEAD}")
        return layers

    def _has_qk_norm(self, layers: Architecture) -> bool:
        if self._method == "eagle3" and self._is_flat and (stored := self._checkpoint.tensor_shapes):
            return any("q_norm" in name for name in stored)
        return layers.qk_norm or self._method != "eagle3"

    def _windows(self, layers: int) -> list[int | None]:
        """Without layer_types, a sliding_window is only left over from the target's config."""
        kinds, window = self.layers.get("layer_types") or (), self.layers.get("sliding_window")
        if not (window and "sliding_attention" in kinds):
            return [None] * layers
        if len(kinds) != layers:
            raise self._own.bad_value("layer_types", kinds, f"as long as num_hidden_layers, which is {layers}")
        if type(window) is not int or window < 2:
            raise self._own.bad_value("sliding_window", window, "a whole number from 2 up")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def _eagle_flags(self) -> Config:
        flags = {flag: self._own.flag(flag) for flag in _EAGLE_FLAGS}
        if flags["norm_before_fc"] and flags["fc_norm"]:
            raise RecipeError(f"{self._name} sets both norm_before_fc and fc_norm, which exclude each other. Keep one.")
        return flags

    def _block(self, layers: Architecture) -> Config:
        own, size, mask = self._own, self._own.block_size(), self._own.values.get("mask_token_id")
        if type(mask) is not int or not 0 <= mask < layers.vocab_size:
            raise own.bad_value("mask_token_id", mask, "the id of a token")
        # speculators writes the key, so a head of its that lacks the key is from before DSpark's block was an option.
        from_anchor = self._checkpoint.has_dspark_block and self._is_flat and not own.flag("dspark_bonus_anchor")
        block: Config = {"block_size": size, "mask_token_id": mask}
        block["sample_from_anchor"] = own.flag("sample_from_anchor", from_anchor)
        block["sliding_window_non_causal"] = own.flag("sliding_window_non_causal")
        block |= dict.fromkeys(("scales_embeddings", "window_moves"), self._is_flat)  # speculators does neither.
        if (key := own.first_of(*_CAUSAL_KEYS)) in own.values:
            block["sliding_window_non_causal"] = not own.flag(key)
            block["causal_block"] = own.flag(key) and not all(self._windows(layers.layers))
            if block["causal_block"] and self._method == "dflash":
                raise own.bad_value(key, True, "false, since specserve has causal blocks only in sliding layers")
        return block

    def _dspark(self, layers: Architecture) -> Config:
        own, rank = self._own, self._own.number("markov_rank")
        return {
            "markov_rank": rank,
            "confidence_inputs": own.confidence_inputs(layers.hidden_size, rank),
            "interleaved_rope": not own.flag(own.first_of(*_NEOX_KEYS), True),
            "attention_sinks": own.flag(own.first_of(*_SINK_KEYS)),
        }


def _variant_features(keys: Config, method_keys: Config, read: set[str]) -> Iterator[str]:
    """Describe each feature of a variant that we do not implement.

    `keys` holds every level of the config, and `read` names those that we implement. `method_keys` holds the keys
    that belong to the method itself, among which any unknown key is refused.
    """
    unread = {key: value for key, value in keys.items() if key not in read}
    yield from unusual_keys(unread)
    yield from unsupported_rope(rope_parameters(keys))
    for kind in sorted(set(keys.get("layer_types") or ()) - {"full_attention", "sliding_attention"}):
        yield f"layer_types = {brief(kind)}"
    for key, value in unread.items():
        is_unknown = key in method_keys and key not in _HARMLESS and not key.startswith("_")
        if value not in _NEUTRAL[key] if key in _NEUTRAL else value and is_unknown:
            yield f"{brief(key)} = {brief(value)}"
