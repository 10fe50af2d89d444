"""The draft models and heads that a run of `tune` ranks, each checked as the recipe's own draft would be."""

from collections.abc import Sequence

from specserve.cli.progress import say

from ..backends.support import check_head_support
from ..errors import RecipeError, refuse_errors
from ..models.plan import Plan, check_plan, make_plan
from ..recipe import Recipe, parse_recipe
from ..store.cache import Cache

_NO_MTP = "tune cannot replay an MTP head, because only TensorRT-LLM runs one."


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
    spec = own.draft.spec.model_copy(update={"model": spec.model, "revision": None, "trust_remote_code": False})
    return make_plan(recipe.model_copy(update={"draft": spec}), cache)
