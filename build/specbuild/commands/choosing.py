"""Chooses a backend for models that are named without a recipe, by running `check` on each that could serve."""

from collections.abc import Iterator
from dataclasses import replace

from specserve import SpecserveError
from specserve.machine.nvml import visible_gpus
from specserve.machine.packages import missing_modules
from specserve.runtime.backends import BACKENDS

from ..errors import Finding
from ..recipe import parse_recipe
from ..recipe.starter import Choice, backends_by_preference

_AMPLE_GIB = 4096
_PLACEMENTS = (
    *({"tensor_parallel": ranks} for ranks in (2, 4, 8)),
    *({"tensor_parallel": 8, "pipeline_parallel": nodes, "nodes": nodes} for nodes in (2, 4, 8)),
)


class Unreadable(SpecserveError):
    """This machine cannot read the checkpoints, so there is nothing to choose by."""


def choose(
    usual: Choice, keep_backend: bool = False, add_head: bool = False, in_process_first: bool = False
) -> tuple[Choice, list[Finding]]:
    """Return the first choice that `check` passes. If there is none, return the nearest one, with its errors.

    The `usual` backend comes first. With `add_head`, a target that has a head of its own gets it where it runs, and
    the other backends that run it come before those that do not.
    """
    if missing_modules("build"):
        raise Unreadable("Reading them needs the [build] extra.")
    has_gpu, failures = bool(usual.gpu or visible_gpus()), list[tuple[Choice, list[Finding]]]()
    ranked = backends_by_preference(has_gpu and not in_process_first)
    others = [] if keep_backend else [name for name in ranked if name != usual.backend]
    for choice in _candidates(usual, others, add_head):
        # What no number of GPUs would mend is found first, with memory to spare.
        is_sized = has_gpu and BACKENDS[choice.backend].device != "cpu"
        if errors := _errors(choice, _AMPLE_GIB if is_sized else None):
            if not failures:
                _check_readable(usual)
            if choice.draft == usual.draft:
                failures.append((choice, errors))
            continue
        if not is_sized or not (errors := _errors(choice)):
            return choice, []
        for placement in _PLACEMENTS:
            if not _errors(spread := replace(choice, target=choice.target | placement)):
                return spread, []
        failures.insert(0, (choice, errors))
    return min(failures, key=lambda failure: len(failure[1]))


def _candidates(usual: Choice, others: list[str], add_head: bool) -> Iterator[Choice]:
    for names in ([usual.backend], others):
        if add_head and not usual.draft:
            able = [name for name in names if "mtp" in BACKENDS[name].draft_methods]
            yield from (replace(usual, backend=name, draft={"method": "mtp"}) for name in able)
        yield from (replace(usual, backend=name) for name in names)


def _check_readable(choice: Choice) -> None:
    from ..deploy.resolution import open_checkpoints
    from ..store.cache import Cache

    try:
        open_checkpoints(parse_recipe(choice.recipe), Cache())
    except (SpecserveError, OSError) as error:
        raise Unreadable(str(error)) from error


def _errors(choice: Choice, memory_gib: float | None = None) -> list[Finding]:
    from ..pipeline import Build

    try:
        findings = Build(parse_recipe({**choice.recipe, "gpu_memory_gib": memory_gib})).findings()
    except (SpecserveError, OSError) as error:
        return [Finding("error", str(error))]
    return [finding for finding in findings if finding.level == "error"]
