"""What `engine.json` says of a cpu engine's shape."""

from typing import Any

from specserve.runtime.backends.cpu import ENGINE_FORMAT

from ...models.architecture import Architecture
from ...models.rope import inverse_frequencies, rotary_scale


def engine_spec(shape: Architecture, int8: bool) -> dict[str, Any]:
    return {
        "version": ENGINE_FORMAT,
        "quantization": "int8" if int8 else "none",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "layers": shape.layers,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "head_size": shape.head_size,
        "norm_epsilon": shape.norm_epsilon,
        "windows": list(shape.windows),
        "inv_freq": [float(f"{frequency:.12g}") for frequency in inverse_frequencies(shape.rope, shape.head_size)],
        "rope_scale": float(f"{rotary_scale(shape.rope):.12g}"),
    }
