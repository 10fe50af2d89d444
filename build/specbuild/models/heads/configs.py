"""Reads a head's config.json, in its original layout or that of speculators, into one description."""

from collections.abc import Iterator, Sequence

from specserve.runtime.api.errors import brief
from specserve.runtime.api.heads import HeadShape

from ...errors import RecipeError, listed
from ..architecture import Architecture, read_architecture, rope_parameters
from ..features import unusual_keys
from ..rope import inverse_frequencies, rotary_scale, unsupported_rope
from ..spellings import settle_config
from .recognition import Config, HeadCheckpoint

# Each key that lists tapped layers, and what to add to its ids to get the layers whose input is read.
_TAP_KEYS = {"eagle_aux_hidden_state_layer_ids": 0, "aux_hidden_state_layer_ids": 0, "target_layer_ids": 1}
_FLAGS = {
    "eagle3": ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
    "dflash": ("sample_from_anchor", "sliding_window_non_causal"),
}
_SECTIONS = ("dflash_config", "eagle_config")  # In the original layouts, these hold the method's own keys.
_READ_KEYS = ("draft_vocab_size", "target_hidden_size", "block_size", "mask_token_id", "num_target_layers")
_HARMLESS_KEYS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "model_type", "transformers_version", "return_dict"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("embed_requires_grad", "tie_word_embeddings", "use_cache", "use_aux_hidden_state"),
)
_LAYER_FAMILIES = ("llama", "qwen3")
_MOST_LAYERS, _LARGEST_BLOCK, _LARGEST_HEAD = 64, 256, 1024


class HeadConfig:
    def __init__(self, checkpoint: HeadCheckpoint) -> None:
        self._name, self._method, stored = checkpoint.name, checkpoint.method, checkpoint.config
        is_nested = checkpoint.layout == "speculators"
        # The config of its decoder layers, as if they were a language model's.
        self.layers = settle_config(
            self._section(stored, "transformer_layer_config") if is_nested else stored, self._name
        )
        sections = {key: value for name in _SECTIONS for key, value in self._section(stored, name).items()}
        self._own = stored | sections
        self._particular = self._own if is_nested else sections  # A key here that we do not know is the method's.

    @property
    def target_layers(self) -> int | None:
        """How many layers it says that its target has."""
        return self._number("num_target_layers", 0) or None

    @property
    def target_name(self) -> str | None:
        verifier = self._section(self._section(self._own, "speculators_config"), "verifier")
        return str(verifier.get("name_or_path") or "") or None

    def shape(self, target_layers: int) -> HeadShape:
        if features := list(self._unimplemented()):
            raise RecipeError(
                listed(
                    f"{self._name} has {feature}, which specserve does not implement in a head. "
                    "Choose another head, or upgrade specserve."
                    for feature in features
                )
            )
        layers = self._architecture()
        flags = {flag: self._flag(flag) for flag in _FLAGS[self._method]}
        if flags.get("norm_before_fc") and flags.get("fc_norm"):
            raise RecipeError(f"{self._name} sets both norm_before_fc and fc_norm, which exclude each other. Keep one.")
        return HeadShape(
            method=self._method,
            taps=self._taps(target_layers, layers.layers),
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
            attention_bias=layers.qkv_bias,
            mlp_bias=layers.mlp_bias,
            qk_norm=layers.qk_norm or self._method == "dflash",
            **(flags | self._block()),
        )

    def _unimplemented(self) -> Iterator[str]:
        config = self.layers
        if config.get("model_type", "llama") not in _LAYER_FAMILIES:
            yield f"layers of the model_type {brief(config['model_type'])}"
            return
        yield from unusual_keys(config)
        yield from unsupported_rope(rope_parameters(config))
        for kind in sorted(set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}):
            yield f"layer_types = {brief(kind)}"
        if self._own.get("quantization_config"):
            yield "quantized weights (quantization_config)"
        if self._own.get("use_aux_hidden_state") is False:
            yield "use_aux_hidden_state = false"
        known = {*_TAP_KEYS, *_FLAGS[self._method], *_READ_KEYS, *_HARMLESS_KEYS, "quantization_config"}
        for key, value in self._particular.items():
            if value and key not in known and not key.startswith("_"):
                yield f"the key {brief(key)} = {brief(value)}"

    def _architecture(self) -> Architecture:
        """Its windows are not used, because a head takes them from layer_types whatever its family."""
        config = {"model_type": "llama", **self.layers}
        if isinstance(count := config.get("num_hidden_layers"), int) and count > _MOST_LAYERS:
            raise self._damaged("num_hidden_layers", count, f"at most {_MOST_LAYERS}")
        layers = read_architecture(config, self._name)
        if layers.heads % layers.kv_heads:
            raise self._damaged("num_key_value_heads", layers.kv_heads, f"a divisor of its {layers.heads} heads")
        if layers.head_size % 2 or layers.head_size > _LARGEST_HEAD:
            raise self._damaged("head_dim", layers.head_size, f"an even number up to {_LARGEST_HEAD}")
        return layers

    def _windows(self, layers: int) -> list[int | None]:
        kinds, window = self.layers.get("layer_types") or ["full_attention"] * layers, self.layers.get("sliding_window")
        if len(kinds) != layers:
            raise self._damaged("layer_types", kinds, f"as long as num_hidden_layers, which is {layers}")
        return [window or None if kind == "sliding_attention" else None for kind in kinds]

    def _taps(self, target_layers: int, layers: int) -> list[int]:
        for key, shift in _TAP_KEYS.items():
            if not (ids := self._own.get(key)):
                continue
            if not isinstance(ids, list) or not all(type(each) is int for each in ids):
                raise self._damaged(key, ids, "a list of layers")
            return [each + shift for each in ids]
        return _usual_taps(self._method, target_layers, layers)

    def _block(self) -> Config:
        if self._method != "dflash":
            return {}
        size, mask = self._own.get("block_size"), self._own.get("mask_token_id")
        if type(size) is not int or not 2 <= size <= _LARGEST_BLOCK:
            raise self._damaged("block_size", size, f"a whole number from 2 to {_LARGEST_BLOCK}")
        if type(mask) is not int or not 0 <= mask < self.layers["vocab_size"]:
            raise self._damaged("mask_token_id", mask, "the id of a token")
        return {"block_size": size, "mask_token_id": mask}

    def _number(self, key: str, default: int) -> int:
        if (value := self._own.get(key)) is not None and (type(value) is not int or value < 1):
            raise self._damaged(key, value, "a positive integer")
        return value or default

    def _flag(self, key: str) -> bool:
        if not isinstance(value := self._own.get(key), bool | None):
            raise self._damaged(key, value, "true or false")
        return bool(value)

    def _section(self, config: Config, key: str) -> Config:
        if not isinstance(value := config.get(key) or {}, dict):
            raise self._damaged(key, value, "an object")
        return value

    def _damaged(self, key: str, value: object, kind: str) -> RecipeError:
        return RecipeError(f"{key} is {brief(value)} in the config.json of {self._name}; it must be {kind}.")


def _usual_taps(method: str, target_layers: int, layers: int) -> list[int]:
    """What each method's own code reads when the config names no layers."""
    if method == "eagle3":
        return [2, target_layers // 2, target_layers - 3]
    outputs: Sequence[float] = [target_layers // 2]
    if layers > 1:
        outputs = [1 + index * (target_layers - 4) / (layers - 1) for index in range(layers)]
    return [round(layer) + 1 for layer in outputs]
