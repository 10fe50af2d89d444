"""A Llama-like decoder's shape, read from its config.json as transformers would read it."""

from dataclasses import dataclass
from typing import Any

from .families import FAMILIES, GEMMAS, decoder_config, with_defaults
from .spellings import bad_value, rope_type, settle_config

ARCHITECTURES = {family.class_name: name for name, family in FAMILIES.items()}


@dataclass(frozen=True)
class Architecture:
    """The fields are part of every cached cpu engine's key, so adding one makes all those engines build again."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # each layer's sliding window
    rope: dict[str, Any]  # rope_type, rope_theta and the type's own parameters

    @property
    def class_name(self) -> str:
        return FAMILIES[self.family].class_name

    @property
    def rope_scaling(self) -> dict[str, Any] | None:
        """The rope's scaling, in the form that transformers 4 and TensorRT-LLM take."""
        scaling = {key: value for key, value in self.rope.items() if key != "rope_theta"}
        return None if scaling["rope_type"] == "default" else scaling

    @property
    def layer_parameters(self) -> int:
        """The number of weights in all the layers' matrices, for a model without experts."""
        attention = 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)
        return self.layers * (attention + 3 * self.hidden_size * self.intermediate_size)


def family_of(config: dict[str, Any]) -> str | None:
    """The family whose causal LM this is, or None for any other model."""
    config = decoder_config(config)
    family = config.get("model_type")
    classes = config.get("architectures") or []
    known = str(family) in FAMILIES and all(ARCHITECTURES.get(name) == family for name in classes)
    return family if known else None


def read_architecture(config: dict[str, Any], name: str) -> Architecture:
    config = with_defaults(decoder_config(settle_config(config, name)))
    family = config["model_type"]

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, int) or value < 1:
            raise bad_value(key, value, name, "a positive integer")
        return value

    heads, layers = size("num_attention_heads"), size("num_hidden_layers")
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", "granite", *GEMMAS) and bool(
        config.get("attention_bias")
    )
    return Architecture(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", size("hidden_size") // heads),
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        qkv_bias=attention_bias or family == "qwen2" or (family == "qwen2_moe" and bool(config.get("qkv_bias", True))),
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "granite") and bool(config.get("mlp_bias")),
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        windows=sliding_windows(config, layers),
        rope=rope_parameters(config),
    )


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The rope's type, base and other parameters. The config must have been through `settle_config`."""
    scaling = config.get("rope_scaling") or {}
    own = {key: value for key, value in scaling.items() if key != "type"}
    return {"rope_theta": config.get("rope_theta") or 10000.0, **own, "rope_type": rope_type(scaling)}


def sliding_windows(config: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    """Each layer's window, in a config of one of our families that has its defaults filled in."""
    family, window = config["model_type"], config.get("sliding_window")
    if family in ("llama", "granite") or (family.startswith("qwen") and not config.get("use_sliding_window")):
        return (None,) * layers
    if family in ("mistral", "mixtral", "phi3", "qwen3_moe"):
        return (window,) * layers
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if family in GEMMAS:
        named = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern")
        period = 2 if family == "gemma2" else named or 6
        return tuple(window if (layer + 1) % period else None for layer in range(layers))
    boundary = config.get("max_window_layers", 28)
    if family == "qwen2_moe":
        return tuple(window if layer < boundary and layer % 2 == 0 else None for layer in range(layers))
    return tuple(window if layer >= boundary else None for layer in range(layers))


def window_period(windows: tuple[int | None, ...]) -> int | None:
    """Return n if every nth layer has full attention and all the others have a sliding window, and else None."""
    period = (*windows, None).index(None) + 1
    regular = all((window is None) == ((layer + 1) % period == 0) for layer, window in enumerate(windows))
    return period if regular else None
