"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Iterator
from typing import Any

_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def unsupported_rope(rope: dict[str, Any]) -> Iterator[str]:
    kind = rope["rope_type"]
    if kind not in _PARAMETERS:
        yield f"rope_scaling of type {kind}"
        return
    for key in sorted(_PARAMETERS[kind] - rope.keys()):
        yield f"rope_scaling of type {kind} without {key}"
    for key in sorted(rope.keys() - _PARAMETERS[kind] - {"rope_type", "rope_theta"}):
        if (key, rope[key]) != ("partial_rotary_factor", 1) and rope[key] is not None:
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
