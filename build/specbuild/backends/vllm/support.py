"""Which checkpoints vLLM loads, and what it needs for them."""

from collections.abc import Iterator
from typing import Any

from ...errors import Finding
from ...models.features import Refusal, not_a_decoder
from ...models.plan import ModelPlan, Plan
from .heads import head_refusals

__all__ = ["check_family", "engine_settings", "extra_files", "head_refusals", "refusals"]


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    yield from not_a_decoder(model)


def check_family(plan: Plan, sm: int | None) -> Iterator[Finding]:
    """What the recipe asks and vLLM lacks for this family, on a GPU of that compute capability if it is known."""
    yield from ()


def engine_settings(plan: Plan) -> dict[str, Any]:
    """The further arguments that vLLM needs for this family."""
    return {}


def extra_files(model: ModelPlan) -> list[str]:
    """The checkpoint's files that vLLM reads beside its config and weights."""
    return []
