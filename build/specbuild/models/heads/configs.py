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
from ..config import Config, bad_value, normalize_config
from ..features import unusual_keys
from .recognition import HeadCheckpoint

_FLAGS = {
    "eagle3": ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
    "dflash": ("sample_from_anchor", "sliding_window_non_causal"),
}
_SECTIONS = ("dflash_config", "eagle_config")  # In the original layouts, these hold the method's own keys.
_READ_KEYS = (
    "draft_vocab_size",
    "target_hidden_size",
    "block_size",
    "mask_token_id",
    "num_target_layers",
    "hidden_act",
)
_CAUSAL_KEYS = ("is_causal", "causal")  # DFlash's
# A flat config often keeps its target's model_type, though the head's layers are a Llama's.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "phi3")
_MOST_LAYERS, _LARGEST_BLOCK, _LARGEST_HEAD = 64, 256, 1024

# The section and key that may list the tapped layers, in vLLM's order of precedence. The number is 1 for a format
# that counts a hidden state by the layer that it leaves, since we always count it by the layer that it enters.
_TAP_PLACES = (
    (None, "eagle_aux_hidden_state_layer_ids", 0),  # speculators, and vLLM's reading of a flat config
    (None, "aux_hidden_state_layer_ids", 0),  # speculators' DFlash
    ("dflash_config", "target_layer_ids", 1),  # z-lab
    (None, "target_layer_ids", 1),  # DeepSpec
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),  # SpecForge and Model Optimizer
)
_TAP_KEYS = {key for _, key, _ in _TAP_PLACES}

# Variants of the methods compute something else, and are refused by these keys at any level of a config. Each key
# has the values with which it changes nothing.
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
# These keys describe the checkpoint or its training, or repeat what its tensors show.
_HARMLESS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "model_type", "transformers_version", "return_dict"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("embed_requires_grad", "tie_word_embeddings", "use_cache", "num_anchors", "loss_decay_gamma"),
    *("parallel_draft_heads_num_layers", "num_aux_hidden_states", "num_aux_layers", "has_own_lm_head"),
)


class HeadConfig:
    def __init__(self, checkpoint: HeadCheckpoint) -> None:
        self._checkpoint, self._name, self._method = checkpoint, checkpoint.name, checkpoint.method
        self._is_flat = checkpoint.layout == "original"
        self._stored = stored = _without_nulls(checkpoint.config)
        layers = (
            stored if self._is_flat else {"model_type": "qwen3"} | self._section(stored, "transformer_layer_config")
        )
        # Given a rope for each kind of layer, speculators uses that of the sliding layers in all of them.
        if rope := self._section(self._section(layers, "rope_parameters"), "sliding_attention"):
            layers = layers | {"rope_parameters": rope}
        # The config of its decoder layers, as if they were a language model's.
        self.layers = normalize_config({"model_type": "llama"} | layers, self._name)
        # Some trainers, such as NeMo Automodel, save a head with a copy of its target's config.
        if (count := layer_count(checkpoint.tensor_shapes)) and count != self.layers.get("num_hidden_layers"):
            self.layers["num_hidden_layers"] = count
            if kinds := self.layers.get("layer_types"):
                self.layers["layer_types"] = kinds[:count]
        sections = {key: value for name in _SECTIONS for key, value in self._section(stored, name).items()}
        self._own = stored | sections
        self._method_keys = sections if self._is_flat else self._own

    @property
    def target_layers(self) -> int | None:
        """The number of layers that the config gives for the head's target, if it gives one."""
        return self._number("num_target_layers", 0) or None

    @property
    def target_name(self) -> str | None:
        verifier = self._section(self._section(self._own, "speculators_config"), "verifier")
        return str(verifier.get("name_or_path") or self._own.get("target_model_name_or_path") or "") or None

    def shape(self, target_layers: int) -> HeadShape:
        if features := list(self._unimplemented()):
            advice = "which specserve does not implement in a head. Choose another head, or upgrade specserve."
            raise RecipeError(listed(f"{self._name} has {feature}, {advice}" for feature in dict.fromkeys(features)))
        layers = self._architecture()
        flags: Config = {flag: self._flag(flag) for flag in _FLAGS[self._method]}
        if flags.get("norm_before_fc") and flags.get("fc_norm"):
            raise RecipeError(f"{self._name} sets both norm_before_fc and fc_norm, which exclude each other. Keep one.")
        return HeadShape(
            method=self._method,
            taps=_read_taps(self._checkpoint, target_layers, layers.layers),
            target_hidden_size=self._number("target_hidden_size", layers.hidden_size),
            vocab_size=layers.vocab_size,
            draft_vocab_size=self._number("draft_vocab_size", layers.vocab_size),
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
            mlp_bias=layers.mlp_bias and self._method != "dflash",
            qk_norm=self._has_qk_norm(layers),
            **(flags | (self._block(layers) if self._method == "dflash" else {})),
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
        read = {*_TAP_KEYS, *_FLAGS[self._method], *_READ_KEYS, *(_CAUSAL_KEYS if self._method == "dflash" else ())}
        yield from _variant_features(self._own | self.layers | self._method_keys, self._method_keys, read)
        if "mask_embedding.pt" in self._checkpoint.source.files:
            yield "an embedding of its own for the mask token (mask_embedding.pt)"

    def _architecture(self) -> Architecture:
        """Read the head's layers as a decoder. `_windows` replaces the result's windows, whatever its family."""
        config = self.layers | ({} if self.layers["model_type"] == "qwen3" else {"model_type": "llama"})
        if isinstance(count := config.get("num_hidden_layers"), int) and count > _MOST_LAYERS:
            raise self._bad_value("num_hidden_layers", count, f"at most {_MOST_LAYERS}")
        layers = read_architecture(config, self._name)
        if layers.heads % layers.kv_heads:
            raise self._bad_value("num_key_value_heads", layers.kv_heads, f"a divisor of its {layers.heads} heads")
        if layers.head_size % 2 or layers.head_size > _LARGEST_HEAD:
            raise self._bad_value("head_dim", layers.head_size, f"an even number up to {_LARGEST_HEAD}")
        return layers

    def _has_qk_norm(self, layers: Architecture) -> bool:
        if self._method == "eagle3" and self._is_flat and (stored := self._checkpoint.tensor_shapes):
            return any("q_norm" in name for name in stored)
        return layers.qk_norm or self._method == "dflash"

    def _windows(self, layers: int) -> list[int | None]:
        """Without layer_types, a sliding_window is only left over from the target's config."""
        kinds, window = self.layers.get("layer_types") or (), self.layers.get("sliding_window")
        if not (window and "sliding_attention" in kinds):
            return [None] * layers
        if len(kinds) != layers:
            raise self._bad_value("layer_types", kinds, f"as long as num_hidden_layers, which is {layers}")
        if type(window) is not int or window < 2:
            raise self._bad_value("sliding_window", window, "a whole number from 2 up")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def _block(self, layers: Architecture) -> Config:
        size, mask = self._own.get("block_size"), self._own.get("mask_token_id")
        if type(size) is not int or not 2 <= size <= _LARGEST_BLOCK:
            raise self._bad_value("block_size", size, f"a whole number from 2 to {_LARGEST_BLOCK}")
        if type(mask) is not int or not 0 <= mask < layers.vocab_size:
            raise self._bad_value("mask_token_id", mask, "the id of a token")
        block: Config = {"block_size": size, "mask_token_id": mask}
        block |= dict.fromkeys(("scales_embeddings", "window_moves"), self._is_flat)  # speculators does neither.
        if key := next((key for key in _CAUSAL_KEYS if key in self._own), None):
            if self._flag(key) and not all(self._windows(layers.layers)):
                raise self._bad_value(key, True, "false, since specserve has causal blocks only in sliding layers")
            block["sliding_window_non_causal"] = not self._flag(key)
        return block

    def _number(self, key: str, default: int) -> int:
        if type(value := self._own.get(key, default)) is not int or (key in self._own and value < 1):
            raise self._bad_value(key, value, "a positive integer")
        return value

    def _flag(self, key: str) -> bool:
        if not isinstance(value := self._own.get(key, False), bool):
            raise self._bad_value(key, value, "true or false")
        return value

    def _section(self, config: Config, key: str) -> Config:
        if not isinstance(value := config.get(key) or {}, dict):
            raise self._bad_value(key, value, "an object")
        return _without_nulls(value)

    def _bad_value(self, key: str, value: object, kind: str) -> RecipeError:
        return bad_value(key, value, self._name, kind)


def _without_nulls(config: Config) -> Config:
    """Some exporters write null for every key that they lack."""
    return {key: value for key, value in config.items() if value is not None}


def _read_taps(head: HeadCheckpoint, target_layers: int, layers: int) -> list[int]:
    """The target's layers whose input the head reads, in ascending order. `layers` is the number of the head's own."""
    for section, key, shift in _TAP_PLACES:
        if not (ids := ((head.config.get(section) or {}) if section else head.config).get(key)):
            continue
        if not isinstance(ids, list) or not all(type(each) is int for each in ids) or len(set(ids)) < len(ids):
            raise bad_value(key, ids, head.name, "a list of different layers")
        if key == "target_layer_ids" and (ids != sorted(ids) or ids[-1] == target_layers - 1):
            # The authors' code joins them as listed and norms the last layer's output. Other servers do neither.
            raise RecipeError(
                f"{key} is {brief(ids)} in the config.json of {head.name}, whose meaning differs from one trainer to "
                "another. Choose a head whose layers are in ascending order, without the target's last."
            )
        return sorted(each + shift for each in ids)
    if head.method == "eagle3":
        return sorted([2, target_layers // 2, target_layers - 3])
    if head.layout == "speculators":
        raise RecipeError(
            f"The config.json of {head.name} has no aux_hidden_state_layer_ids. Add those of its training."
        )
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) + 1 for index in range(layers)]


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
