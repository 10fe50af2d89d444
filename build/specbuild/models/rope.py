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
_COMPUTED_HERE = ("default", "linear", "llama3")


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
    return frequencies


def _llama3(frequency: float, rope: dict[str, Any]) -> float:
    """Slow the waves that are long beside the original context, keep the short ones, and blend between."""
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
    return float(frequency * (kept + (1 - kept) / rope["factor"]))
