"""The checkpoints and adapters that a recipe names, which the pods must be able to fetch."""

from collections.abc import Mapping

from ..models.checkpoint.lora.source import MergedSource
from ..models.plan import Plan
from ..recipe import ModelName, ModelSpec, Recipe

Named = ModelName | ModelSpec


def named_sources(recipe: Recipe) -> dict[str, Named]:
    """By their keys in the recipe, such as `target.base`. The section of a head inside the target names none."""
    named: dict[str, Named] = {}
    for role, spec in (("target", recipe.target), ("draft", recipe.draft)):
        if spec and spec.model:
            named |= {role: spec} | ({f"{role}.base": spec.base} if spec.base else {})
    return named | {f"adapters.{name}": each for name, each in recipe.adapters.items()}


def opened_commits(plan: Plan) -> dict[str, str | None]:
    """The commit that the plan opened of each source, by the same keys."""
    commits = {f"adapters.{each.name}": each.adapter.source.commit for each in plan.adapters}
    for role, part in (("target", plan.target), ("draft", plan.draft or plan.head)):
        if part:
            source = part.checkpoint.source
            commits[role] = source.commit
            if isinstance(source, MergedSource):
                commits[f"{role}.base"] = source.base.commit
    return commits


def at_commits(recipe: Recipe, commits: Mapping[str, str | None]) -> Recipe:
    """The recipe with the revision of each source whose key has a commit."""
    named = {
        key: each.model_copy(update={"revision": commits[key]}) if commits.get(key) else each
        for key, each in named_sources(recipe).items()
    }
    sections: dict[str, object] = {}
    for role in named.keys() & {"target", "draft"}:
        base = named.get(f"{role}.base")
        sections[role] = named[role].model_copy(update={"base": base}) if base else named[role]
    if recipe.adapters:
        sections["adapters"] = {name: named[f"adapters.{name}"] for name in recipe.adapters}
    return recipe.model_copy(update=sections)
