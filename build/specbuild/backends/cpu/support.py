"""Which checkpoints the cpu engine computes faithfully."""

from collections.abc import Iterator
from functools import lru_cache

from ...errors import RecipeError
from ...models.checkpoint import Checkpoint
from ...models.features import Refusal, unimplemented
from ...models.plan import ModelPlan, Plan
from ...models.sizes import TOWER
from ...models.stored_tensors import ANY_LAYOUT, Expected, strict_tensor_refusals
from . import heads
from .families import KINDS, Llama, read_family


@lru_cache(maxsize=4)
def _family(checkpoint: Checkpoint) -> Llama | None:
    return read_family(checkpoint.config, checkpoint.name)


def checked_family(checkpoint: Checkpoint) -> Llama:
    """For a checkpoint that has no refusals."""
    family = _family(checkpoint)
    assert family
    return family


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint = model.checkpoint
    try:
        if not (family := _family(checkpoint)):
            yield Refusal(
                f"is a {checkpoint.architecture}, which the cpu backend does not implement",
                f"It runs {', '.join(f'{stem}ForCausalLM' for stem, _ in KINDS.values())}.",
            )
            return
        yield from (features := [unimplemented(feature, "cpu") for feature in dict.fromkeys(family.unimplemented())])
        if not features:
            family.layout  # noqa: B018
    except RecipeError as error:
        yield Refusal(f"cannot be read: {str(error).rstrip('.')}")
    if stored := checkpoint.quantization:
        yield Refusal(
            f"is quantized by {stored.label}, as its quantization_config says, which the cpu backend does not read",
            "Name the original checkpoint, which it quantizes itself.",
        )


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    assert plan.head
    return heads.refusals(plan.head)


def tensor_refusals(model: ModelPlan) -> Iterator[Refusal]:
    return strict_tensor_refusals(model, ANY_LAYOUT, expected_tensors(checked_family(model.checkpoint)))


def expected_tensors(family: Llama) -> Expected:
    layout = family.layout
    return Expected(
        layout.expected_shapes,
        len(layout.shape.layers),
        layout.tied_embeddings,
        lambda name: bool(TOWER.match(name)) or family.is_spare(name),
    )
