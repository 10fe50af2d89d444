"""`specserve build`, its earlier stages `convert` and `engines`, and `repo`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specserve.cli.commands.options import json_option, print_json
from specserve.cli.progress import say
from specserve.cli.terminal import output
from specserve.machine.packages import require_extra
from specserve.runtime.backends import BACKENDS

from .options import RECIPE, backend_option, gpu_option

if TYPE_CHECKING:
    from specserve.runtime.api.manifest import Role

    from ..pipeline import Build, Report, Stage
    from ..recipe import Recipe

_ENGINE = click.Path(exists=True, file_okay=False, path_type=Path)
_dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Print the steps without running them. This needs no GPU and no weights."
)
force_option = click.option(
    "--force", is_flag=True, help="Replace another model in --out, or files that were edited or damaged there."
)
_remote_cache_option = click.option(
    "--remote-cache", metavar="URL", help="Share built engines with other machines, through this object store URL."
)


def start_build(recipe: "Recipe", remote_cache: str | None = None) -> "Build":
    require_extra("build", "Reading checkpoints", suggest=recipe.backend if BACKENDS[recipe.backend].modules else "")
    from ..pipeline import Build

    if not remote_cache:
        return Build(recipe)
    require_extra("remote", "--remote-cache")
    from ..store.cache import Cache
    from ..store.remote_cache import RemoteCache

    return Build(recipe, Cache(remote=RemoteCache(remote_cache)))


def _recipe_command(function: Callable[..., None]) -> click.Command:
    decorators = (
        json_option,
        gpu_option,
        backend_option,
        force_option,
        click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write."),
        click.argument("recipe", type=RECIPE),
    )
    for decorator in decorators:
        function = decorator(function)
    return click.command(function)


@_recipe_command
@_dry_run_option
@_remote_cache_option
def build(**arguments: Any) -> None:
    """Turn a recipe into a Triton model repository.

    Engines are cached, so an unchanged model is not built again. Set SPECSERVE_CACHE to move the cache.

    \b
      specserve build recipe.yaml --out repo
    """
    _run_to("repository", **arguments)


@_recipe_command
@_dry_run_option
@_remote_cache_option
def convert(**arguments: Any) -> None:
    """Run a build only as far as the converted checkpoints.

    They are written to OUT/target and OUT/draft.
    """
    _run_to("checkpoints", **arguments)


@_recipe_command
@_dry_run_option
@_remote_cache_option
def engines(**arguments: Any) -> None:
    """Run a build only as far as the engines.

    They are written to OUT/target and OUT/draft, and `specserve repo` makes a repository of them.
    """
    _run_to("engines", **arguments)


@_recipe_command
@click.option("--target-engine", required=True, type=_ENGINE, help="The folder of the target's engine.")
@click.option("--draft-engine", type=_ENGINE, help="The folder of the draft's engine.")
def repo(out: Path, target_engine: Path, draft_engine: Path | None, force: bool, as_json: bool, **recipe: Any) -> None:
    """Make a model repository from engines that are already built.

    This needs no GPU.

    \b
      specserve repo recipe.yaml --target-engine e/target --draft-engine e/draft --out repo
    """
    folders: dict[Role, Path] = {"target": target_engine, **({"draft": draft_engine} if draft_engine else {})}
    _print(open_build(**recipe).adopt_engines(folders, out.expanduser(), force), as_json, servable=True)


def open_build(recipe: Path, backend: str | None, gpu: str | None, remote_cache: str | None = None) -> "Build":
    from ..recipe import load_recipe

    return start_build(load_recipe(recipe, backend, gpu), remote_cache)


def _run_to(stage: "Stage", out: Path, dry_run: bool, force: bool, as_json: bool, **recipe: Any) -> None:
    job = open_build(**recipe)
    report = (job.dry_run if dry_run else job.run)(out.expanduser(), stage, force)
    _print(report, as_json, servable=stage == "repository" and not dry_run)


def _print(report: "Report", as_json: bool, servable: bool) -> None:
    print_json(report) if as_json else output("\n".join(report.get("steps") or ()) or Path(report["out"]))
    if source := report.get("private_source"):
        say(
            f"Note: only you can read the result, because not everyone can read {source}. "
            f"To let other users read it, run: chmod -R go+rX {shlex.quote(report['out'])}"
        )
    if servable:
        say(f"Serve it with: specserve serve {shlex.quote(report['out'])}")
