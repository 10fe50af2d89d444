"""Which backends compute a checkpoint faithfully. The others refuse it by name, and point to those."""

import importlib
from collections.abc import Iterator
from types import ModuleType

from specserve.runtime.backends import BACKENDS

from ..errors import Finding
from ..models.features import Refusal, has_untrusted_code
from ..models.plan import ModelPlan, Plan
from ..models.stored_tensors import tensor_refusals


def _support(backend: str) -> ModuleType:
    """A backend's `support` module reads only a checkpoint's small files, so it can be asked about any model."""
    return importlib.import_module(f"..{backend}.support", __name__)


def _refusals(model: ModelPlan, backend: str) -> list[Refusal]:
    """A backend whose loader reads unusual layouts, or needs more of the tensors, has its own `tensor_refusals`."""
    support = _support(backend)
    return list(support.refusals(model)) or list(getattr(support, "tensor_refusals", tensor_refusals)(model))


def check_support(model: ModelPlan, backend: str) -> Iterator[Finding]:
    if refusals := _refusals(model, backend):
        others = other_backends(model, backend)
        for refusal in refusals:
            yield Finding("error", f"The {model.label} {refusal.reason}.", f"{refusal.fix} {others}".strip())


def check_overridden_keys(model: ModelPlan) -> Iterator[Finding]:
    """On TensorRT-LLM, another key or the checkpoint could overrule what the recipe spells out."""
    spec, given = model.spec, model.spec.model_fields_set
    if "tensor_parallel" in given and spec.tensor_parallel != spec.ranks:
        message = (
            f"{model.role}.tensor_parallel is {spec.tensor_parallel}, but {model.role}.gpus names {spec.ranks} GPUs."
        )
        yield Finding("error", message, "Remove tensor_parallel, or name one GPU for each rank.")
    if "kv_cache_quantization" in given and spec.kv_cache_quantization == "none" and model.fp8_kv_cache:
        yield Finding(
            "error",
            f"{model.role}.kv_cache_quantization is none, but {model.checkpoint.name} was exported with an fp8 KV "
            "cache, which TensorRT-LLM keeps.",
            "Remove the key, or name another checkpoint.",
        )


def check_head_support(plan: Plan) -> Iterator[Finding]:
    """Whether the recipe's backend runs its head on its target."""
    if plan.head and (refusals := _head_refusals(plan, plan.recipe.backend)):
        others = [name for name in BACKENDS if not _head_refusals(plan, name) and not _refusals(plan.target, name)]
        for refusal in refusals:
            yield Finding(
                "error", f"The {plan.head.label} {refusal.reason}.", f"{refusal.fix} {_which_runs_it(others)}".strip()
            )


def _head_refusals(plan: Plan, backend: str) -> list[Refusal]:
    assert plan.head
    if plan.head.method not in BACKENDS[backend].draft_methods:
        return [Refusal(f"is of a kind that the {backend} backend does not run")]
    return list(_support(backend).head_refusals(plan))


def _which_runs_it(backends: list[str]) -> str:
    named = " or ".join(f"`backend: {name}`" for name in backends)
    return f"{named} runs it." if backends else "No other backend runs it as it is."


def other_backends(model: ModelPlan, backend: str) -> str:
    """A sentence that names the backends, other than this one, that take the model."""
    others = [name for name in BACKENDS if name != backend and not _refusals(model, name)]
    sentence = _which_runs_it(others)
    for name in others:
        if model.checkpoint.quantization and BACKENDS[name].loads_with_transformers:
            sentence += f" On {name}, that format may need a further package."
        if has_untrusted_code(model) and BACKENDS[name].loads_with_transformers:
            sentence += f" On {name}, that may take the checkpoint's own code, which only loading it can test."
    return sentence
