"""`engine.json`: what the runtime needs to know about a cpu engine."""

from typing import Any

from ...models.architecture import Architecture
from ...models.rope import inverse_frequencies

# Also part of every cache key. Raise it with any change to the graph or to the numbers in it.
ENGINE_FORMAT = 1


def engine_spec(shape: Architecture, int8: bool) -> dict[str, Any]:
    return {
        "version": ENGINE_FORMAT,
        "quantization": "int8" if int8 else "none",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "layers": shape.layers,
        "kv_heads": shape.kv_heads,
        "head_size": shape.head_size,
        "inv_freq": [float(f"{frequency:.12g}") for frequency in inverse_frequencies(shape.rope, shape.head_size)],
    }
