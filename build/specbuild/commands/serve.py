"""`specserve serve`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .build import start_build

if TYPE_CHECKING:
    from specserve.launch.endpoints import Endpoints

    from ..pipeline import Build

_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument("source", metavar="[DIR|RECIPE]", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--target", help="Instead of a recipe: a hub id or folder to serve on the cpu backend.")
@click.option("--draft", help="The draft model for --target.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--grpc-port", default=8001, type=_PORT, show_default=True, help="0 picks a free port.")
@click.option("--http-port", default=8000, type=_PORT, show_default=True, help="0 picks a free port.")
@click.option("--metrics-port", default=8002, type=_PORT, show_default=True, help="0 picks a free port.")
@click.option("--dry-run", is_flag=True, help="Print the command instead of running it.")
@click.option("--verbose", is_flag=True, help="Show all of Triton's log.")
def serve(
    source: Path | None, target: str | None, draft: str | None, dry_run: bool, verbose: bool, **addresses: Any
) -> None:
    """Run Triton in the foreground until Ctrl-C.

    DIR is a built model repository. A recipe, or --target, is built first.

    \b
      specserve serve repo
      specserve serve --target HuggingFaceTB/SmolLM2-360M-Instruct
    """
    from specserve.launch.endpoints import Endpoints
    from specserve.launch.foreground import run_in_foreground
    from specserve.launch.server import Server

    if (source is None) == (target is None) or (draft and not target):
        raise click.UsageError("Give either a repository or recipe, or --target with an optional --draft.")
    endpoints = Endpoints(**addresses)
    if dry_run:
        click.echo(_described(source, target, draft, endpoints))
        return
    endpoints.claimed()  # a port in use should not be found only after a long build
    with _repository(source, target, draft) as root:
        server = Server(root, endpoints, verbose)
        urls = server.endpoints.url
        line = f"Ready: {server.manifest.name} on gRPC {urls('grpc')}, HTTP {urls('http')}, metrics {urls('metrics')}"
        run_in_foreground(server, on_ready=lambda: click.echo(line))


@contextmanager
def _repository(source: Path | None, target: str | None, draft: str | None) -> Iterator[Path]:
    if source and source.is_dir():
        yield source
        return
    build = _build_for(source, target, draft)
    with build.cache.scratch() as folder:  # there, the engines are hard links and take no room
        build.run(folder)
        yield folder


def _build_for(recipe: Path | None, target: str | None, draft: str | None) -> "Build":
    from ..recipe import load_recipe, parse_recipe

    models = {role: {"model": model} for role, model in (("target", target), ("draft", draft)) if model}
    return start_build(load_recipe(recipe) if recipe else parse_recipe({"backend": "cpu", **models}))


def _described(source: Path | None, target: str | None, draft: str | None, endpoints: "Endpoints") -> str:
    from specserve.launch.command import as_shell, launch_command
    from specserve.runtime.manifest import Manifest

    with tempfile.TemporaryDirectory(prefix="specserve-") as scratch:
        if source and source.is_dir():
            manifest = Manifest.read(source)
            steps, root, backend, gpus = [], source.absolute(), manifest.backend, manifest.gpus
        else:
            build = _build_for(source, target, draft)
            steps, root = build.dry_run(Path(scratch))["steps"], Path("repository")
            backend, gpus = build.plan.recipe.backend, build.backend.gpus
        triton = launch_command(backend, gpus, endpoints, Path(scratch), "specserve_")
    return "\n".join([*steps, as_shell(triton, root)])
