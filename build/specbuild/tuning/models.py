"""Loads a recipe's models into this process, on whichever engine can run them here."""

from dataclasses import replace
from importlib.util import find_spec

from specserve.extras import require_extra
from specserve.gpus import visible_gpus
from specserve.runtime.assemble import load_model
from specserve.runtime.local.model import Model

from ..backend import backend_for
from ..cache import Cache
from ..direct.base import DirectBackend
from ..errors import refuse_errors
from ..plan import ModelPlan, Plan, check_weight_files, make_plan
from ..recipe import ModelSpec, Recipe
from ..sizes import sizes_of
from ..support import check_support
from .timing import BATCH

_LARGE = 4e9  # parameters; above this, torch can use a GPU and needs no conversion first
_KEPT_KEYS = {"model", "revision", "max_seq_len", "trust_remote_code"}


def choose_engine(plans: list[Plan]) -> str:
    backend = plans[0].recipe.backend
    if backend in ("cpu", "torch"):
        return backend
    if any(True for plan in plans for model in plan.models for _ in check_support(model, "cpu")):
        return "torch"
    prefer_torch = sizes_of(plans[0].target.checkpoint).parameters > _LARGE or not find_spec("onnxruntime")
    return "torch" if prefer_torch and find_spec("torch") else "cpu"


def on_engine(plan: Plan, engine: str, cache: Cache) -> Plan:
    """The same models, without the settings that only the recipe's own backend has."""
    recipe = plan.recipe
    if recipe.backend == engine:
        return plan

    def section(spec: ModelSpec | None) -> ModelSpec | None:
        if spec is None:
            return None
        here = len(visible_gpus()) if engine == "torch" and spec is recipe.target else 0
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


def load(plan: Plan, model: ModelPlan, cache: Cache) -> Model:
    backend = backend_for(plan, cache)
    require_extra(plan.recipe.backend, f"Running the {model.label} here")
    refuse_errors([*backend.check(building=True), *check_weight_files(model)])
    entry = replace(
        model.manifest_entry("."), settings=backend.settings(model) if isinstance(backend, DirectBackend) else {}
    )
    return load_model(plan.recipe.backend, backend.engine(model).path, entry, BATCH, model.role == "target")
