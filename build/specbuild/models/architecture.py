"""A Llama-like decoder's shape and rotary frequencies, read from its config.json as transformers would read them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from .config import FAMILIES, GEMMAS, bad_value, decoder_config, normalize_config, rope_type, with_defaults

ARCHITECTURES = {family.class_name: name for name, family in FAMILIES.items()}

# For each kind of scaling, the parameters that it needs.
_ROPE_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "longrope": {"short_factor", "long_factor"},
}
_COMPUTED_ROPES = ("default", "linear", "llama3", "yarn")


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
    config = with_defaults(decoder_config(normalize_config(config, name)))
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
    """The rope's type, base and other parameters. The config must have been through `normalize_config`."""
    scaling = config.get("rope_scaling") or {}
    own = {key: value for key, value in scaling.items() if key != "type"}
    return {"rope_theta": config.get("rope_theta") or 10000.0, **own, "rope_type": rope_type(scaling)}


def text_rope(rope: dict[str, Any]) -> dict[str, Any]:
    """Qwen3.5 has three axes of positions for images, and in a text they are all the same."""
    return {key: value for key, value in rope.items() if not key.startswith("mrope_")}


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


def unsupported_rope(rope: dict[str, Any], kinds: Collection[str] = _COMPUTED_ROPES) -> Iterator[str]:
    kind = rope["rope_type"]
    if kind not in kinds:
        yield f"rope_scaling of type {kind}"
        return
    given = {key for key, value in rope.items() if value is not None}
    for key in sorted(_ROPE_PARAMETERS[kind] - given):
        yield f"rope_scaling of type {kind} without {key}"
    known = _ROPE_PARAMETERS[kind] | {"rope_type", "rope_theta"}
    if kind == "yarn":
        # transformers reads the two scales only as a pair, and TensorRT-LLM reads each alone.
        paired = rope.get("mscale") and rope.get("mscale_all_dim")
        known |= {"beta_fast", "beta_slow", *(("mscale", "mscale_all_dim") if paired else ())}
    for key in sorted(given - known):
        if (key, rope[key]) not in (("partial_rotary_factor", 1), ("truncate", True)):
            yield f"the rope parameter {key} = {rope[key]}"


def inverse_frequencies(rope: dict[str, Any], head_size: int) -> list[float]:
    frequencies = [float(rope["rope_theta"]) ** (-i / head_size) for i in range(0, head_size, 2)]
    if rope["rope_type"] == "linear":
        return [frequency / rope["factor"] for frequency in frequencies]
    if rope["rope_type"] == "llama3":
        return [_llama3(frequency, rope) for frequency in frequencies]
    return _yarn(frequencies, rope) if rope["rope_type"] == "yarn" else frequencies


def rotary_scale(rope: dict[str, Any]) -> float:
    """The factor on the cosines and sines, with which YaRN keeps attention sharp in a longer context."""
    if rope["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def _yarn(frequencies: list[float], rope: dict[str, Any]) -> list[float]:
    """Keep the frequencies with many turns in the original context, scale those with few, and blend in between."""

    def index_with(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return len(frequencies) * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * len(frequencies) - 1)
    slowed = (min(max((index - first) / (last - first or 0.001), 0), 1) for index in range(len(frequencies)))
    return [
        frequency * (1 - share + share / rope["factor"]) for frequency, share in zip(frequencies, slowed, strict=True)
    ]


def _llama3(frequency: float, rope: dict[str, Any]) -> float:
    """Scale a frequency whose wavelength is long for the original context, keep a short one, and blend in between."""
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
    return float(frequency * (kept + (1 - kept) / rope["factor"]))
