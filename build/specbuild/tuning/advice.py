"""What to try next when no draft pays."""

from collections.abc import Iterator, Sequence

from specserve.runtime.backends import BACKENDS, backends_for

from ..models.heads.layers import stored_head_parameters
from ..models.plan import Plan
from ..models.sizes import sizes_of
from ..recipe.advice import SMALL_DRAFT, known_head, suits_a_small_draft
from .costs import Costs
from .prediction import WORTHWHILE, Figures, Workload

_WITHIN_REACH = 0.85  # Few drafts are accepted more often than this.


def why_it_fails(draft: Figures, cost: Costs) -> str:
    """Whether a draft that does not pay is wrong too often, is too slow, or is too dear to verify."""
    name, acceptance = draft["name"], draft["acceptance"] or 0
    if draft["speedup"] >= WORTHWHILE:
        return (
            f"The gain with {name} is likely but not sure, since its range begins at {draft['speedup_range'][0]:.2f}x. "
            "To settle it, serve it and run `specserve bench`."
        )
    needed = _least_acceptance(cost, [row["length"] for row in draft["lengths"]])
    if needed and acceptance < needed <= _WITHIN_REACH:
        return (
            f"At these costs {name} needs an acceptance rate of about {needed:.0%}, and it has {acceptance:.0%}. "
            "Try one that is closer to the target: of the same release and tuning, or trained on its answers."
        )
    step, verification = cost.target(), cost.target(1, 2)
    if (verifying := verification / step - 1) > (drafting := (cost.round(1) - verification) / step):
        return (
            f"Verifying one drafted token adds {verifying:.0%} to the target's step, so no draft can gain much. "
            "Try hardware with more arithmetic for its memory's speed, or a target without experts."
        )
    return f"Drafting one token with {name} takes {drafting:.0%} of the target's step, which is too much. " + (
        "Try a small draft model, or none." if draft.get("method") == "mtp" else "Try a smaller or quantized draft."
    )


def untried(plan: Plan, candidates: Sequence[Plan], report: Figures) -> Iterator[str]:
    """The heads and drafts that the target has or could have, and what is left if none helps."""
    heads, recipe = [each.head for each in candidates if each.head], plan.recipe
    known = known_head(recipe.target.model)
    if stored_head_parameters(plan.target.checkpoint) and all(head.has_files for head in heads):
        yield (
            "The target has a draft head of its own. "
            f"Set `draft: {{method: mtp}}`{_on_a_backend_for('mtp', recipe.backend)}, and run `specserve bench`."
        )
    elif known and known.model not in [head.spec.model for head in heads]:
        yield f"A head was trained for this target. Pass `--backend {known.backend} --draft {known.model}`."
    elif not heads:
        yield (
            "A head costs less than a draft model. If one was trained for this target, such as an EAGLE-3 head, "
            f"pass it as --draft{_on_a_backend_for('eagle3', recipe.backend)}."
        )
    drafts = [each.draft.spec.model for each in candidates if each.draft]
    if SMALL_DRAFT not in drafts and suits_a_small_draft(recipe.backend, sizes_of(plan.target.checkpoint).parameters):
        yield f"A draft model may be of another family, with another tokenizer. Pass `--draft {SMALL_DRAFT}`."
    if report["lookup"] and not (report["verdict"]["lookup_pays"] or BACKENDS[recipe.backend].plans_rounds):
        yield (
            f"The {recipe.backend} backend drafts even where that is a loss. "
            "Until a draft pays, remove `draft` and set `speculation.prompt_lookup: false`."
        )


def _least_acceptance(cost: Costs, lengths: Sequence[int]) -> float | None:
    for percent in range(1, 100):
        workloads = (Workload.assumed(percent / 100, min(length, cost.block_tokens or length)) for length in lengths)
        if any(workload.speedup(cost) >= WORTHWHILE for workload in workloads):
            return percent / 100
    return None


def _on_a_backend_for(method: str, backend: str) -> str:
    able = backends_for(method)
    return "" if backend in able else f" with the backend {' or '.join(able)}"
