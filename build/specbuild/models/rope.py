"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Collection, Iterator
from typing import Any

# For each kind of scaling, the parameters that it needs.
_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "longrope": {"short_factor", "long_factor"},
}
_COMPUTED_HERE = ("default", "linear", "llama3", "yarn")


def unsupported_rope(rope: dict[str, Any], kinds: Collection[str] = _COMPUTED_HERE) -> Iterator[str]:
    kind = rope["rope_type"]
    if kind not in kinds:
        yield f"rope_scaling of type {kind}"
        return
    given = {key for key, value in rope.items() if value is not None}
    for key in sorted(_PARAMETERS[kind] - given):
        yield f"rope_scaling of type {kind} without {key}"
    known = _PARAMETERS[kind] | {"rope_type", "rope_theta"}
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
