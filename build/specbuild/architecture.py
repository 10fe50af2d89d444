"""A Llama-like decoder's shape, read from its config.json as transformers would read it."""

from dataclasses import dataclass
from typing import Any

from .errors import RecipeError

# What each family's configuration class assumes for a key that is left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


@dataclass(frozen=True)
class Architecture:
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
        return next(name for name, family in ARCHITECTURES.items() if family == self.family)

    @property
    def layer_parameters(self) -> int:
        """The weights of all the layers' matrices."""
        attention = 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)
        return self.layers * (attention + 3 * self.hidden_size * self.intermediate_size)


def family_of(config: dict[str, Any]) -> str | None:
    """The family whose causal LM this is, or None for any other model."""
    family = config.get("model_type")
    classes = config.get("architectures") or []
    known = family in _DEFAULTS and all(ARCHITECTURES.get(name) == family for name in classes)
    return family if known else None


def read_architecture(config: dict[str, Any], name: str) -> Architecture:
    family = config["model_type"]
    config = {**_DEFAULTS[family], **config}

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, int) or value < 1:
            raise RecipeError(f"{key} is {value!r} in the config.json of {name}; it must be a positive integer.")
        return value

    heads, layers = size("num_attention_heads"), size("num_hidden_layers")
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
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
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        windows=_windows(config, layers),
        rope=rope_parameters(config),
    )


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older_name = rope.pop("type", "default")
    theta = config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta") or 10000.0
    return {"rope_type": older_name, "rope_theta": theta, **rope}


def _windows(config: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    if config["model_type"] == "mistral":
        return (config["sliding_window"],) * layers
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return (None,) * layers
    first = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or ["sliding_attention" if i >= first else "" for i in range(layers)]
    return tuple(config["sliding_window"] if kind == "sliding_attention" else None for kind in kinds)
