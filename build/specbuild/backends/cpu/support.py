"""Which checkpoints the cpu engine computes faithfully."""

from collections.abc import Iterator

from ...models.features import Refusal, unimplemented, unreadable, unusual_features
from ...models.plan import ModelPlan
from ...models.rope import unsupported_rope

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
