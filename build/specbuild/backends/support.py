"""Which backends compute a checkpoint faithfully. The others refuse it by name, and point to those."""

import importlib
from collections.abc import Iterator
from types import ModuleType

from specserve.runtime.backends import BACKENDS

from ..errors import Finding
from ..models.features import Refusal
from ..models.plan import ModelPlan, Plan


def _support(backend: str) -> ModuleType:
    """A backend's `support` module reads only a checkpoint's small files, so it can be asked about any model."""
    return importlib.import_module(f"..{backend}.support", __name__)


def _refusals(model: ModelPlan, backend: str) -> list[Refusal]:
    return list(_support(backend).refusals(model))


def check_support(model: ModelPlan, backend: str) -> Iterator[Finding]:
    if refusals := _refusals(model, backend):
        others = elsewhere(model, backend)
        for refusal in refusals:
            yield Finding("error", f"The {model.label} {refusal.reason}.", f"{refusal.fix} {others}".strip())


def check_head_support(plan: Plan) -> Iterator[Finding]:
    """Whether the recipe's backend runs its head on its target."""
    if plan.head and (refusals := _head_refusals(plan, plan.recipe.backend)):
        others = [name for name in BACKENDS if not _head_refusals(plan, name) and not _refusals(plan.target, name)]
        for refusal in refusals:
            yield Finding(
                "error", f"The {plan.head.label} {refusal.reason}.", f"{refusal.fix} {_named(others)}".strip()
            )


def _head_refusals(plan: Plan, backend: str) -> list[Refusal]:
    assert plan.head
    if plan.head.method not in BACKENDS[backend].draft_methods:
        return [Refusal(f"is of a kind that the {backend} backend does not run")]
    return list(_support(backend).head_refusals(plan))


def _named(backends: list[str]) -> str:
    named = " or ".join(f"`backend: {name}`" for name in backends)
    return f"{named} runs it." if backends else "No other backend runs it as it is."


def elsewhere(model: ModelPlan, backend: str) -> str:
    """A sentence that names the backends, other than this one, that take the model."""
    others = [name for name in BACKENDS if name != backend and not _refusals(model, name)]
    sentence = _named(others)
    for name in others:
        if model.checkpoint.quantization and BACKENDS[name].loads_with_transformers:
            sentence += f" On {name}, that format may need a further package."
    return sentence
