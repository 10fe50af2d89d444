"""`specserve build`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from specserve.commands.options import json_option
from specserve.extras import require_extra
from specserve.progress import say

if TYPE_CHECKING:
    from ..pipeline import Build
    from ..recipe import Recipe


def start_build(recipe: "Recipe") -> "Build":
    require_extra("build", "Reading checkpoints")
    from ..pipeline import Build

    return Build(recipe)


@click.command()
@click.argument("recipe", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--backend", help="Use this backend instead of the recipe's.")
@click.option("--dry-run", is_flag=True, help="Check the recipe and print the steps. Fetches no weights.")
@json_option
def build(recipe: Path, out: Path, backend: str | None, dry_run: bool, as_json: bool) -> None:
    """Turn a recipe into a Triton model repository.

    Engines are cached by content, in SPECSERVE_CACHE if that is set.

    \b
      specserve build recipe.yaml --out repo
    """
    from ..recipe import load_recipe

    job = start_build(load_recipe(recipe, backend))
    out = out.expanduser()
    report = job.dry_run(out) if dry_run else job.repository(out)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    elif dry_run:
        click.echo("\n".join(report["steps"]))
    else:
        click.echo(report["out"])
        say(f"Serve it with: specserve serve {shlex.quote(str(out))}")
