"""`specserve init` and `specserve schema`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from specserve.cli.commands.options import print_json
from specserve.cli.progress import say
from specserve.cli.terminal import output
from specserve.runtime.api.files import users_file
from specserve.runtime.api.heads import HEAD_NAMES
from specserve.runtime.backends import BACKENDS

from .options import quantization_option

if TYPE_CHECKING:
    from ..recipe.starter import Choice


@click.command()
@click.option("--target", required=True, help="The model to serve: a hub id or a folder.")
@click.option("--draft", help="A small model, of any family on most backends, or a trained head.")
@quantization_option
@click.option(
    "--method",
    type=click.Choice(["model", *HEAD_NAMES]),
    help="The kind of draft, if its checkpoint does not say. mtp uses the target's own head, without --draft.",
)
@click.option(
    "--backend",
    help=f"What runs the models: {', '.join(BACKENDS)}. By default one that runs them, and suits this machine.",
)
@click.option("--gpu", help="The GPU to plan for, such as H100.")
@click.option(
    "--out",
    default="recipe.yaml",
    show_default=True,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The file to write, or - to print it.",
)
@click.option("--force", is_flag=True, help="Replace the recipe and the schema beside it, if they exist.")
def init(
    target: str,
    draft: str | None,
    quantization: str | None,
    backend: str | None,
    gpu: str | None,
    out: Path,
    force: bool,
    method: str | None,
) -> None:
    """Write a short recipe, and its JSON Schema for editors.

    This reads the models' configs, and chooses a backend that `check` passes. A target with a head of its own gets it.

    \b
      specserve init --target HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
      specserve init --target Qwen/Qwen3-8B --draft z-lab/Qwen3-8B-DFlash-b16
    """
    from ..recipe.starter import SCHEMA_FILE, first_choice, schema_text, starter_recipe

    printing, out = str(out) == "-", out.expanduser()
    usual, note = first_choice(target, draft, backend, gpu, method, quantization)
    if not printing and out.exists() and not force:
        raise click.UsageError(f"{out} exists, and was left alone. Name another --out, or pass --force.")
    say("Checking which backend runs these models.")
    choice = _checked(usual, keep_backend=bool(backend))
    if note and choice.backend == usual.backend:
        say(f"Note: {note}")
    text = starter_recipe(choice, out.absolute().parent, not printing)
    if printing:
        output(text, nl=False)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    schema_path = out.with_name(SCHEMA_FILE)
    with users_file(out) as recipe_file:
        recipe_file.write_text(text, encoding="utf-8")
        if force or not schema_path.exists():
            with users_file(schema_path) as schema_file:
                schema_file.write_text(schema_text(), encoding="utf-8")
        elif not schema_path.is_file() or schema_path.read_text("utf-8", "replace") != schema_text():
            say(f"Note: {schema_path} is not this release's schema, and was left alone. --force replaces it.")
    output(out)
    say(f"Next: specserve check {shlex.quote(str(out))}")


def _checked(usual: "Choice", keep_backend: bool) -> "Choice":
    from .choosing import Unreadable, choose

    if keep_backend and not usual.gpu and BACKENDS[usual.backend].in_process:  # There is nothing left to choose.
        return usual
    try:
        choice, errors = choose(usual, keep_backend, add_head=True)
    except Unreadable as error:
        say(f"Warning: The models cannot be read here, so the {usual.backend} backend may not run them. {error}")
        return usual
    for finding in errors:
        say(f"Warning: `specserve check` will refuse this recipe as it is. {finding}")
    if choice.backend != usual.backend:
        say(f"Note: The {usual.backend} backend does not run this, so the recipe is for {choice.backend}.")
    if ranks := choice.target.get("tensor_parallel"):
        say(f"Note: One GPU cannot hold it, so the recipe takes {ranks * choice.target.get('nodes', 1)}.")
    if choice.draft != usual.draft:
        say("Note: The target has a draft head of its own, and the recipe drafts with it.")
    return choice


@click.command()
def schema() -> None:
    """Print the recipe's JSON Schema."""
    from ..recipe.starter import recipe_schema

    print_json(recipe_schema())
