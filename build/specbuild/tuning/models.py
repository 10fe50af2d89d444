"""The models that `tune` compares: their plans, and their runners in this process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from specserve.cli.progress import say
from specserve.machine.nvml import visible_gpus
from specserve.machine.packages import missing_modules, require_extra
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.loading import load_head, load_runner
from specserve.runtime.engine.runner import Runner

from ..backends.builder import HeadBuilder, builder_for
from ..backends.support import check_head_support, check_support
from ..backends.unconverted import UnconvertedBuilder
from ..errors import RecipeError, refuse_errors
from ..models.plan import ModelPlan, Plan, check_plan, check_weight_files, make_plan
from ..models.sizes import sizes_of
from ..recipe import ModelSpec, Recipe, parse_recipe
from ..store.cache import Cache
from .timing import BATCH

_NO_MTP = "tune cannot replay an MTP head, because only TensorRT-LLM runs one."
_LARGE = 4e9  # parameters; a larger model is better loaded as it is, perhaps onto a GPU, than converted first
_KEPT_KEYS = {"method", "model", "revision", "base", "max_seq_len", "trust_remote_code"}


def candidate_plans(recipe: Recipe, own: Plan, others: Sequence[str], cache: Cache) -> dict[str, Plan]:
    """By the name of the draft model or head. `own` is the plan of the recipe as it is."""
    plans: dict[str, Plan] = {}
    for plan in (own, *(_with_draft(recipe, own, name, cache) for name in others)):
        refuse_errors([*check_plan(plan), *check_head_support(plan)])
        if plan.head and not plan.head.shape:
            if not others:
                raise RecipeError(f"{_NO_MTP} Serve the recipe and run `specserve bench`, or pass --draft.")
            say(f"{_NO_MTP} Compare the others with it by `specserve bench`.")
        elif candidate := plan.draft or plan.head:
            plans.setdefault(candidate.checkpoint.name, plan)
    return plans


def _with_draft(recipe: Recipe, own: Plan, name: str, cache: Cache) -> Plan:
    """A draft model is run with the settings of the recipe's own. A head has no such settings."""
    spec = parse_recipe({"backend": recipe.backend, "target": {"model": name}}).target
    plan = make_plan(recipe.model_copy(update={"draft": spec}), cache)
    if not (plan.draft and own.draft):
        return plan
    spec = own.draft.spec.model_copy(update={key: getattr(spec, key) for key in _KEPT_KEYS - {"method", "max_seq_len"}})
    return make_plan(recipe.model_copy(update={"draft": spec}), cache)


def choose_engine(plans: list[Plan]) -> str:
    """The recipe's own backend if it runs in process, and otherwise the in-process one that suits the models."""
    if BACKENDS[own := plans[0].recipe.backend].in_process:
        return own
    engines = [name for name, backend in BACKENDS.items() if backend.in_process]
    models = [model for plan in plans for model in plan.models]
    large = sizes_of(plans[0].target.checkpoint).parameters > _LARGE

    def drawbacks(name: str) -> tuple[bool, ...]:
        converts, missing = BACKENDS[name].builds_engines, bool(missing_modules(name))
        refuses = converts and any(True for model in models for _ in check_support(model, name))
        refuses |= any(plan.head.method not in BACKENDS[name].draft_methods for plan in plans if plan.head)
        # A small model is worth converting, and a large one is not. If an extra must be installed first, the
        # converting engine is preferred at any size, because its extra is the lighter one.
        wrong_for_size = converts == (large and not missing)
        return refuses, missing, wrong_for_size

    return min(engines, key=drawbacks)


def on_engine(plan: Plan, engine: str, cache: Cache) -> Plan:
    """The same models, without the settings that only the recipe's own backend has."""
    recipe = plan.recipe
    if recipe.backend == engine:
        return plan

    def section(spec: ModelSpec | None) -> ModelSpec | None:
        if spec is None:
            return None
        here = len(visible_gpus()) if BACKENDS[engine].device != "cpu" and spec is recipe.target else 0
        kept = {key: getattr(spec, key) for key in _KEPT_KEYS}
        return ModelSpec.model_construct(**kept, gpus=list(range(here)) if here > 1 else None)

    changes: dict[str, object] = {"backend": engine, "target": section(recipe.target), "draft": section(recipe.draft)}
    # What must fit is this run, on this machine.
    changes |= {
        "gpu": None,
        "gpu_memory_gib": None,
        "limits": recipe.limits.model_copy(update={"max_batch_size": BATCH}),
    }
    return make_plan(Recipe.model_copy(recipe, update=changes), cache)


def load(plan: Plan, model: ModelPlan, cache: Cache, taps: Sequence[int] = ()) -> Runner:
    builder = builder_for(plan, cache)
    require_extra(plan.recipe.backend, f"Running the {model.label} here")
    refuse_errors([*builder.check(building=True), *check_weight_files(model)])
    settings = builder.settings(model) if isinstance(builder, UnconvertedBuilder) else {}
    entry = replace(model.manifest_entry("."), settings=settings)
    return load_runner(plan.recipe.backend, builder.engine(model).path, entry, BATCH, taps)


def load_plans_head(plan: Plan, target: Runner, cache: Cache) -> Runner:
    assert plan.head
    refuse_errors([*check_head_support(plan), *check_weight_files(plan.head)])
    files = cast(HeadBuilder, builder_for(plan, cache)).head_files(plan.head)
    return load_head(plan.recipe.backend, files.path, plan.head.manifest_entry(".", {}), target)
