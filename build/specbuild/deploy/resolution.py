"""Reads a recipe's checkpoints, to check it, pin its revisions and size the deployment. It downloads no weights."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hub

from specserve import SpecserveError
from specserve.machine.gpu_catalog import gpu_named, nearest_gpu
from specserve.runtime.backends import BACKENDS

from ..backends.builder import BuildFootprint
from ..errors import Finding, RecipeError, refuse_errors
from ..models.checkpoint.hub import ask_hub
from ..models.checkpoint.lora.adapter import Adapter
from ..models.checkpoint.opening import is_adapter, reach
from ..pipeline import Build
from ..recipe import Recipe
from ..store.cache import Cache
from .cluster import GIB
from .needs import DISK_MARGIN, Needs, Resources, pod_memory, server_resources
from .sources import Named, at_commits, named_sources, opened_commits

_PRODUCT_LABEL = "nvidia.com/gpu.product"
_USUAL_GPU_GIB = 79
_GENERATIONS = 2  # An upgrade is built beside the repository that is being served.
_CALIBRATION_SHARE = 0.85  # of a GPU, for the weights; the rest is for activations


@dataclass(frozen=True)
class Resolution:
    recipe: Recipe  # with a commit as the revision of each hub model that was found
    needs: Needs | None  # if the checkpoints could be read
    findings: list[Finding]


def resolve(recipe: Recipe, node_selector: Mapping[str, str]) -> Resolution:
    """Raise if `check` would refuse the recipe on the cluster's GPUs.

    The pods may have a token or a volume that this machine lacks, so an unreadable checkpoint is only a warning.
    """
    cache = Cache()
    recipe = _with_bases(recipe, cache)
    try:
        open_checkpoints(recipe, cache)
    except (SpecserveError, OSError) as error:
        commits = {key: _commit(named) for key, named in named_sources(recipe).items()}
        unread = Finding("warning", f"The recipe cannot be checked or sized here. {error}")
        return Resolution(at_commits(recipe, commits), None, [unread])
    planned = _on_clusters_gpu(recipe, node_selector)
    try:
        job = Build(planned, cache)
        refuse_errors(findings := job.findings())
    except RecipeError as error:
        advice = "Pass --gpu if the cluster's GPUs differ, or --no-plan to deploy it unchecked."
        raise RecipeError(f"{error}\nThe build would be refused in the cluster too. {advice}") from error
    findings = [finding for finding in findings if finding.level == "warning"]
    plan, footprint, build = job.plan, job.builder.footprint(), job.builder.build_footprint()
    sizing = recipe.limits.max_batch_size, recipe.instances, recipe.target.nodes
    server = server_resources(recipe.backend, footprint, *sizing)
    gpu = gpu_named(planned.gpu or "")  # This machine's own GPUs say nothing about the cluster's.
    memory_gib = recipe.gpu_memory_gib or (gpu.memory_gib if gpu else None)
    if build.gpu_memory and not memory_gib:
        message = f"No GPU is named, so the calibration is sized for GPUs of {_USUAL_GPU_GIB} GiB."
        findings.append(Finding("warning", message, "If yours differ, pass --gpu."))
    needs = _needs(recipe, server, build, memory_gib or _USUAL_GPU_GIB)
    return Resolution(at_commits(recipe, opened_commits(plan)), needs, findings)


def _needs(recipe: Recipe, server: Resources, build: BuildFootprint, gpu_memory_gib: float) -> Needs:
    disk = _GENERATIONS * DISK_MARGIN * build.disk
    if not BACKENDS[recipe.backend].builds_on_gpu:
        memory = max(server.memory or 0, pod_memory(build.host_memory, recipe.instances, 0))
        return Needs(server, Resources(0, memory), disk)
    gpus = max(server.gpus, math.ceil(build.gpu_memory / (_CALIBRATION_SHARE * gpu_memory_gib * GIB)))
    return Needs(server, Resources(gpus, pod_memory(build.host_memory, recipe.instances, gpus)), disk)


def open_checkpoints(recipe: Recipe, cache: Cache) -> None:
    """Raise if this machine cannot reach one of them, whatever they hold."""
    for key, named in named_sources(_with_bases(recipe, cache)).items():
        if named.is_local and not Path(named.model).is_dir():
            raise RecipeError(f"{key}.model is {named.model}, which only the pods have.")
        reach(named, cache)


def _with_bases(recipe: Recipe, cache: Cache) -> Recipe:
    """Write out the base of each adapter that is to be merged, so that it is treated as any other source."""
    for role, spec in (("target", recipe.target), ("draft", recipe.draft)):
        with suppress(SpecserveError, OSError):  # The checks say what is wrong with it.
            if spec and spec.model and not spec.base and is_adapter(source := reach(spec, cache)):
                recipe = recipe.model_copy(update={role: spec.model_copy(update={"base": Adapter(source).base})})
    return recipe


def _commit(spec: Named) -> str | None:
    """The hub tells the commit of a gated model even to those who may not read its files."""
    if not spec.is_local:
        info = partial(hub.model_info, spec.model, revision=spec.revision, timeout=30)
        with suppress(SpecserveError):
            return ask_hub(spec.model, spec.revision, info, patient=False).sha
    return None


def _on_clusters_gpu(recipe: Recipe, node_selector: Mapping[str, str]) -> Recipe:
    label = None if recipe.gpu else node_selector.get(_PRODUCT_LABEL)
    gpu = nearest_gpu(label) if label else None
    return recipe.model_copy(update={"gpu": gpu.name}) if gpu else recipe
