"""A build from end to end: check, build or reuse the engines, write the repository."""

from pathlib import Path
from typing import Any

from specserve.progress import say

from .backend import backend_for
from .cache import Cache, Entry
from .errors import RecipeError, listed
from .output import check_output
from .plan import ModelPlan, check_plan, check_weight_files, make_plan
from .recipe import Recipe
from .repository import write_repository

REPORT_VERSION = 1


class Build:
    """Making one checks the recipe against its checkpoints, and fetches no weights."""

    def __init__(self, recipe: Recipe, cache: Cache | None = None) -> None:
        self.cache = cache or Cache()
        self.plan = make_plan(recipe, self.cache)
        self.backend = backend_for(self.plan, self.cache)
        self.findings = [*check_plan(self.plan), *self.backend.check()]
        for model in self.plan.models:
            self.findings += check_weight_files(model)
        if errors := [finding for finding in self.findings if finding.level == "error"]:
            raise RecipeError(listed(dict.fromkeys(errors)))
        for finding in self.findings:
            say(f"{finding.level.capitalize()}: {finding}")

    def dry_run(self, out: Path) -> dict[str, Any]:
        check_output(out)
        steps = [step for model in self.plan.models for step in self.backend.describe(model)]
        return self._report(out, steps=steps)

    def repository(self, out: Path) -> dict[str, Any]:
        check_output(out)
        self.backend.check_machine()
        engines = {model.role: self._announced(model, self.backend.engine(model)) for model in self.plan.models}
        write_repository(self.plan, self.backend, engines, out)
        return self._report(out, engines={role: _described(entry) for role, entry in engines.items()})

    def _announced(self, model: ModelPlan, entry: Entry) -> Entry:
        say(f"{'Reused' if entry.hit else 'Built'} the {model.label} ({entry.key})")
        return entry

    def _report(self, out: Path, **details: object) -> dict[str, Any]:
        recipe = self.plan.recipe
        return {
            "version": REPORT_VERSION,
            "name": recipe.model_name,
            "backend": recipe.backend,
            "out": str(out.absolute()),
            **details,
        }


def _described(entry: Entry) -> dict[str, Any]:
    return {"key": entry.key, "cache_hit": entry.hit, "path": str(entry.path)}
