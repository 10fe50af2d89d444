"""Which checkpoints the cpu engine computes faithfully, and how it describes them."""

from collections.abc import Iterator
from typing import Any

from specserve.runtime.backends.cpu import ENGINE_FORMAT, UNQUANTIZED_FORMAT

from ...models.architecture import Architecture, inverse_frequencies, rotary_scale, unsupported_rope
from ...models.features import Refusal, unimplemented, unreadable, unusual_features
from ...models.plan import ModelPlan
from ...models.stored_tensors import ANY_LAYOUT, strict_tensor_refusals

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    if refusal := unreadable(model, "cpu", _FAMILIES):
        yield refusal
        return
    for feature in (*unusual_features(model), *unsupported_rope(model.architecture.rope)):
        yield unimplemented(feature, "cpu")
    if stored := model.checkpoint.quantization:
        yield Refusal(
            f"is quantized by {stored.label}, as its quantization_config says, which the cpu backend does not read",
            "Name the original checkpoint, which it quantizes itself.",
        )


def tensor_refusals(model: ModelPlan) -> Iterator[Refusal]:
    return strict_tensor_refusals(model, ANY_LAYOUT)


def engine_spec(shape: Architecture, quantization: str) -> dict[str, Any]:
    """What `engine.json` says about the model's shape."""
    return {
        "version": UNQUANTIZED_FORMAT if quantization == "none" else ENGINE_FORMAT,
        "quantization": quantization,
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
