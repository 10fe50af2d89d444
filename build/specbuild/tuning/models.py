"""The models that `tune` compares: their plans, and their runners in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from specserve.cli.progress import say
from specserve.machine.nvml import visible_gpus
from specserve.machine.packages import missing_modules, require_extra
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.loading import load_head, load_runner
from specserve.runtime.engine.runner import Runner
from specserve.runtime.text.bridge.pair import Bridge
from specserve.runtime.text.bridge.side import Side
from specserve.runtime.text.tokenizer import Tokenizer

from ..backends.builder import HeadBuilder, builder_for
from ..backends.support import check_head_support, check_support
from ..backends.unconverted import UnconvertedBuilder
from ..errors import RecipeError, refuse_errors
from ..models.plan import ModelPlan, Plan, check_plan, check_weight_files, make_plan
from ..models.sizes import sizes_of
from ..recipe import ModelSpec, Recipe, parse_recipe
from ..store.cache import Cache
from .timing import BATCH

_INSTEAD = "Serve the recipe and run `specserve bench`, or pass --acceptance RATE for an estimate that runs no model."
_LARGE = 4e9  # parameters; a larger model is better loaded as it is, perhaps onto a GPU, than converted first
_KEPT_KEYS = {"method", "model", "revision", "base", "max_seq_len", "trust_remote_code"}


def candidate_plans(recipe: Recipe, own: Plan, others: Sequence[str], cache: Cache) -> dict[str, Plan]:
    """By the name of the draft model or head. `own` is the plan of the recipe as it is."""
    plans: dict[str, Plan] = {}
    for plan in (own, *(_with_draft(recipe, own, name, cache) for name in others)):
        refuse_errors([*check_plan(plan), *check_head_support(plan)])
        if candidate := plan.draft or plan.head:
            is_built_in = plan.head and not plan.head.has_files
            plans.setdefault(candidate.label if is_built_in else candidate.checkpoint.name, plan)
    return plans


def replayable(own: Plan, candidates: Mapping[str, Plan]) -> dict[str, Plan]:
    """The candidates that run in this process. Raise if the target does not, or if none of them does."""
    if BACKENDS[own.recipe.backend].in_process:
        return dict(candidates)
    engines = [name for name, backend in BACKENDS.items() if backend.in_process]
    only = f"tune replays prompts on {' or '.join(engines)}"
    if not any(_runs(name, replace(own, draft=None, head=None)) for name in engines):
        raise RecipeError(f"{only}, and neither runs the {own.target.label}. {_INSTEAD}")
    kept = {name: plan for name, plan in candidates.items() if any(_runs(engine, plan) for engine in engines)}
    for name, plan in candidates.items():
        if name not in kept and (candidate := plan.draft or plan.head):
            if not kept:
                raise RecipeError(f"{only}, and neither runs the {candidate.label}. {_INSTEAD}")
            say(f"{only}, and neither runs the {candidate.label}. Compare the others with it by `specserve bench`.")
    return kept


def _runs(engine: str, plan: Plan) -> bool:
    there = replace(plan, recipe=plan.recipe.model_copy(update={"backend": engine}))
    if any(True for _ in check_head_support(there)):
        return False
    return not any(True for model in plan.models for _ in check_support(model, engine))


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
    large = sizes_of(plans[0].target.checkpoint).parameters > _LARGE

    def drawbacks(name: str) -> tuple[bool, ...]:
        converts, missing = BACKENDS[name].builds_engines, bool(missing_modules(name))
        refuses = not all(_runs(name, plan) for plan in plans)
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
        "adapters": {},
        "engine_args": {},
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


def bridge_of(plan: Plan, tokenizer: Tokenizer) -> Bridge | None:
    """What carries text to the plan's draft model, if that has another tokenizer than the target's."""
    if not (plan.draft and plan.draft_chat):
        return None
    target = Side(plan.chat.folder, plan.target.checkpoint.vocab_size, tokenizer)
    return Bridge(target, Side(plan.draft_chat.folder, plan.draft.checkpoint.vocab_size), plan.chat.end_ids)


def load_plans_head(plan: Plan, target: Runner, cache: Cache) -> Runner:
    assert plan.head
    refuse_errors([*check_head_support(plan), *check_weight_files(plan.head)])
    files = cast(HeadBuilder, builder_for(plan, cache)).head_files(plan.head)
    return load_head(plan.recipe.backend, files.path, plan.head.manifest_entry(".", {}), target)
