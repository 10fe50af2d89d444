"""A build from end to end: check, build or reuse the engines, write the repository."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cache as memoized
from pathlib import Path
from typing import Any, Literal, cast

from specserve.cli.progress import say
from specserve.launch.integrity import record_files
from specserve.runtime.api.manifest import Role
from specserve.runtime.backends import BACKENDS

from .backends.builder import HeadBuilder, builder_for
from .backends.support import check_head_support, check_support
from .errors import Finding, RecipeError, refuse_errors
from .models.adapters import adapter_files
from .models.checkpoint.lora.source import MergedSource
from .models.heads import HeadPlan
from .models.plan import ModelPlan, check_plan, check_weight_files, make_plan
from .recipe import Recipe
from .repository import write_repository
from .store.cache import Cache, Entry
from .store.output import ModelIdentity, Output, replacing
from .store.privacy import private_path

Stage = Literal["checkpoints", "engines", "repository"]
Report = dict[str, Any]

FORMAT_VERSION = 1  # of reports, and of the manifests of the first two stages


class Build:
    """The constructor opens the recipe's checkpoints. Each method checks them before it fetches any weights."""

    def __init__(self, recipe: Recipe, cache: Cache | None = None) -> None:
        self.cache = cache or Cache()
        self.plan = make_plan(recipe, self.cache)
        self.builder = builder_for(self.plan, self.cache)

    def findings(self) -> list[Finding]:
        """All that can be learned of the recipe without weights or a GPU."""
        weights = [finding for each in self._parts for finding in check_weight_files(each)]
        return self._all_findings([*self.builder.check(building=True), *weights])

    def dry_run(self, out: Path, stage: Stage = "repository", force: bool = False) -> Report:
        self._checked_output(out, force, self.builder.check(building=True))
        steps = []
        for model in self.plan.models:
            if isinstance(source := model.checkpoint.source, MergedSource):
                steps.append(f"# {model.label}: merge it into {source.base.name}, in this process")
            steps += self.builder.describe(model, stage == "checkpoints")
        if head := self.plan.separate_head:
            steps.append(f"# {head.label}: link, copy or convert its config and weights")
        if stage == "repository":
            steps += [f"# {each.label}: copy its matrices" for each in self.plan.adapters]
        return self._report(out, steps=steps)

    def run(self, out: Path, stage: Stage = "repository", force: bool = False) -> Report:
        """Build as far as `stage`, and write what it makes to `out`. `force` replaces edits or another model there."""
        output = self._checked_output(out, force, self.findings())
        self.builder.check_machine()
        with self.cache.leasing():
            return self._make(output, stage)

    def _make(self, out: Output, stage: Stage) -> Report:
        make = self.builder.convert if stage == "checkpoints" else self.builder.engine
        made: dict[Role, Entry] = {}
        described: dict[Role, Report] = {}

        def record(role: Role, label: str, entry: Entry) -> None:
            made[role] = entry
            say(f"{'Reused' if entry.hit else 'Built'} the {label} ({entry.key})")
            described[role] = {"key": entry.key, "cache_hit": entry.hit, "path": str(entry.path)}
            if fidelity := self.builder.fidelity(entry):
                described[role]["fidelity"] = asdict(fidelity)
                say(
                    f"  Against the unquantized model, on {fidelity.tokens} tokens that it was not calibrated on: KL "
                    f"divergence {fidelity.kl_divergence:.2g}, same first choice {fidelity.same_first_choice:.1%}"
                )

        if head := self.plan.separate_head:  # The head is built first, since it is small and may yet be refused.
            record("draft", head.label, cast(HeadBuilder, self.builder).head_files(head))
        for model in self.plan.models:
            record(model.role, model.label, make(model))
        adapters = self._adapter_files() if stage == "repository" else {}
        privacy = self._keep_private(out)
        if stage == "repository":
            write_repository(self.plan, self.builder, made, adapters, out)
        else:
            with replacing(out) as staging:
                for role, entry in made.items():
                    staging.add(entry, role)
                staging.manifest = {"format": f"specserve-{stage}", "version": FORMAT_VERSION}
        return self._report(
            out.folder, **{"checkpoints" if stage == "checkpoints" else "engines": described}, **privacy
        )

    def adopt_engines(self, folders: Mapping[Role, Path], out: Path, force: bool = False) -> Report:
        """Write a repository for engines that were built earlier or elsewhere."""
        if not self.plan.recipe.draft and "draft" not in folders:  # The target's own head was only implied.
            self.plan = replace(self.plan, head=None)
            self.builder = builder_for(self.plan, self.cache)
        if ("draft" in folders) != bool(self.plan.draft or self.plan.separate_head):
            raise RecipeError("Give --draft-engine if the recipe has a draft, and only then.")
        refuse_errors(check_head_support(self.plan))
        if BACKENDS[backend := self.plan.recipe.backend].builds_engines:
            refuse_errors(finding for model in self.plan.models for finding in check_support(model, backend))
        if (head := self.plan.separate_head) and not cast(HeadBuilder, self.builder).holds_head(head, folders["draft"]):
            raise RecipeError(
                f"{folders['draft']} does not hold the config and weights of the {head.label}. "
                "Make it with `specserve engines`."
            )
        self.plan = self.builder.adopt(folders)
        self.builder = builder_for(self.plan, self.cache)
        output = self._checked_output(out, force, self.builder.check(building=False))
        engines = {role: Entry("", folder, record_files(folder), hit=False) for role, folder in folders.items()}
        with self.cache.leasing():
            adapters, files = self._adapter_files(), [e.path / name for e in engines.values() for name in e.files]
            privacy = self._keep_private(output, files)
            write_repository(self.plan, self.builder, engines, adapters, output)
        described = {role: {"path": str(folder.absolute())} for role, folder in folders.items()}
        return self._report(out, engines=described, **privacy)

    def _adapter_files(self) -> dict[str, Entry]:
        return {each.name: adapter_files(each, self.plan.target.checkpoint, self.cache) for each in self.plan.adapters}

    @property
    def _parts(self) -> list[ModelPlan | HeadPlan]:
        return [*self.plan.models, *filter(None, [self.plan.head])]

    def _all_findings(self, more: Iterable[Finding]) -> list[Finding]:
        return list(dict.fromkeys([*check_plan(self.plan), *check_head_support(self.plan), *more]))

    def _checked_output(self, out: Path, force: bool, more: Iterable[Finding]) -> Output:
        findings = self._all_findings(more)
        refuse_errors(findings)
        for finding in findings:
            say(finding.labelled)
        output = Output(out, self._model(), force)
        output.check()
        return output

    def _model(self) -> ModelIdentity:
        name, target = self.plan.recipe.model_name, self.plan.target
        if not target.spec.is_local:
            return ModelIdentity(name, target.spec.short_name)

        @memoized
        def weights() -> str | None:
            try:
                return self.cache.key({"weights": target.checkpoint.weight_digests()})
            except RecipeError:  # Engines can be adopted without the weights.
                return None

        place = self.cache.key({"path": os.path.normpath(target.spec.model)})
        return ModelIdentity(name, target.spec.short_name, place, weights)

    def _keep_private(self, out: Output, engine_files: Iterable[Path] = ()) -> Report:
        """Hide the output from other users if any of its sources is private, and return the report's key for that."""
        sources = [each.checkpoint.source for each in self._parts]
        sources += [each.adapter.source for each in self.plan.adapters]
        found = [*(source.private_path(out.folder) for source in sources), private_path(engine_files, out.folder)]
        out.private = any(found)
        return {"private_source": str(next(filter(None, found)))} if out.private else {}

    def _report(self, out: Path, **details: object) -> Report:
        recipe = self.plan.recipe
        return {
            "version": FORMAT_VERSION,
            "name": recipe.model_name,
            "backend": recipe.backend,
            "out": str(out.absolute()),
            **details,
        }
