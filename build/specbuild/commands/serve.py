"""`specserve serve`."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specserve.cli.commands.gateway import (
    anonymous_option,
    api_key_option,
    cors_option,
    drain_option,
    read_api_key,
    refuse_if_open_to_pages,
    server_tls_options,
)
from specserve.cli.commands.options import PORT, read_secret, secret_option
from specserve.cli.progress import say
from specserve.cli.terminal import output
from specserve.machine.packages import require_extra
from specserve.runtime.api.access import SECRET_VARIABLE
from specserve.runtime.backends import backend_named
from specserve.runtime.backends.hosting import Node

from ..store.references import is_url
from .build import start_build
from .options import ModelsPath, NamedModels, model_options, named_models

if TYPE_CHECKING:
    from specserve.launch.endpoints import Endpoints
    from specserve.launch.security import Security
    from specserve.launch.server import Server

    from ..pipeline import Build


_OPEN_NODES = "The nodes' ports take no secret, so only these machines must be able to reach them."


class _PathOrUrl(ModelsPath):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if isinstance(value, str) and is_url(value) else super().convert(value, param, ctx)


@click.command()
@click.argument("source", metavar="[DIR|RECIPE|URL]", required=False, type=_PathOrUrl(exists=True, path_type=Path))
@model_options
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Beyond loopback, it needs a secret, mutual TLS or --allow-anonymous.",
)
@click.option("--grpc-port", default=8001, type=PORT, show_default=True, help="The clients' port; 0 picks a free one.")
@click.option(
    "--http-port",
    type=PORT,
    help="Triton's HTTP port; 0 picks a free one. By default 8000, or none with a secret or mutual TLS.",
)
@click.option(
    "--metrics-port", default=8002, type=PORT, show_default=True, help="The port for metrics; 0 picks a free one."
)
@click.option("--openai-port", type=PORT, help="Also serve the OpenAI API, on this port.")
@click.option("--http-host", help="The address for Triton's HTTP. By default loopback, whatever --host is.")
@click.option("--metrics-host", help="The address for metrics. By default --host, or loopback with TLS.")
@click.option(
    "--leader",
    metavar="HOST[:PORT]",
    envvar="SPECSERVE_LEADER",
    show_envvar=True,
    help="With target.nodes: the address of the node of rank 0, where the nodes meet. The port is 29501 by default.",
)
@click.option(
    "--node-rank",
    default=0,
    type=click.IntRange(min=0),
    envvar="SPECSERVE_NODE_RANK",
    show_envvar=True,
    help="This machine's number among them. Only rank 0, the default, listens for clients.",
)
@server_tls_options
@secret_option
@api_key_option
@anonymous_option
@cors_option
@drain_option
@click.option(
    "--checksums/--no-checksums", default=True, help="Check every file's SHA-256 before loading. On by default."
)
@click.option("--dry-run", is_flag=True, help="Print the command instead of running it.")
@click.option("--verbose", is_flag=True, help="Show all of Triton's log.")
def serve(
    source: Path | str | None,
    leader: str | None,
    node_rank: int,
    secret_file: Path | None,
    api_key_file: Path | None,
    cors_origins: tuple[str, ...],
    drain_timeout: float,
    checksums: bool,
    dry_run: bool,
    verbose: bool,
    **arguments: Any,
) -> None:
    """Serve a model with Triton, in the foreground until Ctrl-C.

    DIR is a built model repository. A recipe, or --target, is built first. The URL of a pushed
    repository is pulled into the cache first.

    \b
      specserve serve repo
      specserve serve --target HuggingFaceTB/SmolLM2-360M-Instruct --openai-port 8080
    """
    from specserve.launch.nodes import node_at
    from specserve.launch.server import Server, check_launchable
    from specserve.launch.signals import exiting_on_signals

    from ..migrations.manifest import with_footprint
    from ..migrations.repository import upgrade_snapshot

    models = named_models(arguments)
    if (source is None) == (models is None):
        raise click.UsageError("Give either a repository or recipe, or --target with an optional --draft.")
    if (node := node_at(node_rank, leader)) and node.rank:  # The options for clients are only the leader's.
        _follow(source, models, node, checksums, dry_run, drain_timeout)
        return
    endpoints, security = _network(secret_file, **arguments)
    if endpoints.openai_port is None and api_key_file:
        raise click.UsageError("--api-key-file is for the OpenAI API. Add --openai-port, or use --secret-file.")
    if endpoints.openai_port is None and cors_origins:
        raise click.UsageError("--cors-origin is for the OpenAI API. Add --openai-port.")
    api_key = read_api_key(api_key_file) or security.secret
    refuse_if_open_to_pages(cors_origins, api_key, security.allow_anonymous)
    if dry_run:
        output(_described(source, models, endpoints, security, node))
        return
    if endpoints.openai_port is not None:
        require_extra("openai", "--openai-port")
    check_launchable(endpoints, security).claimed()  # None of this should be found only after a long build.
    if endpoints.is_beyond_loopback("http"):
        say("Warning: HTTP listens beyond loopback. It has no TLS, and anyone can crash Triton with a large upload.")
    with exiting_on_signals(), _repository(source, models) as root:
        checksums = checksums and root == source  # What was just built or pulled has been checked.
        server = Server(root, endpoints, verbose, security, checksums, upgrade_snapshot, with_footprint, node)
        if node:
            say(f"Waiting for the other nodes at {node.leader_host} port {node.leader_port}. {_OPEN_NODES}")
        _run(server, api_key, drain_timeout, cors_origins)


def _follow(
    source: Path | str | None,
    models: NamedModels | None,
    node: Node,
    checksums: bool,
    dry_run: bool,
    drain_seconds: float,
) -> None:
    from specserve.launch.nodes import follow
    from specserve.launch.signals import exiting_on_signals

    place = f"node {node.rank}, with the leader at {node.leader_host} port {node.leader_port}"
    if dry_run:
        output(f"# This would run the engine's workers as {place}. Only the leader runs Triton.")
        return
    with exiting_on_signals(), _repository(source, models) as root:
        say(f"Joining as {place}. {_OPEN_NODES}")
        checksums = checksums and root == source
        follow(root, node, checksums, lambda manifest: output(f"Ready: {manifest.name} as {place}"), drain_seconds)


def _network(
    secret_file: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    allow_anonymous: bool,
    **addresses: Any,
) -> tuple["Endpoints", "Security"]:
    from specserve.launch.endpoints import Endpoints
    from specserve.launch.security import Security

    secret = read_secret(secret_file, os.environ.get(SECRET_VARIABLE))
    security = Security(secret, tls_cert, tls_key, tls_client_ca, allow_anonymous)
    security.check()
    return security.applied_to(Endpoints(**addresses)), security


def _run(server: "Server", api_key: str | None, drain_seconds: float, cors_origins: tuple[str, ...]) -> None:
    endpoints, gateway = server.endpoints, None
    labels = {"grpc": "gRPC", "http": "HTTP", "metrics": "metrics", "openai": "OpenAI"}
    addresses = ", ".join(f"{labels[protocol]} {endpoints.url(protocol)}" for protocol in endpoints.protocols)
    line = f"Ready: {server.manifest.name} on {addresses}"
    if endpoints.openai_port is not None:
        from specserve.gateway.server import embedded_gateway

        gateway = embedded_gateway(server, api_key, cors_origins)
    server.run_in_foreground(lambda: output(line), drain_seconds, gateway)


@contextmanager
def _repository(source: Path | str | None, models: NamedModels | None) -> Iterator[Path]:
    if isinstance(source, str):
        require_extra("remote", "Serving from a store")
        from ..store.cache import Cache
        from ..store.transfer import pulled

        with pulled(source, Cache()) as folder:
            yield folder
        return
    if source and source.is_dir():
        yield source
        return
    from specserve.launch.cleanup import cleaned_if_killed

    build = _build_for(source, models)
    # In the cache, the engines can be hard links, which take no room.
    with build.cache.scratch() as folder, cleaned_if_killed(folder.parent):
        with build.cache.writing():
            build.run(folder)
        yield folder


def _build_for(recipe: Path | None, models: NamedModels | None) -> "Build":
    from ..recipe import load_recipe

    if models:
        return start_build(models.recipe())
    assert recipe
    return start_build(load_recipe(recipe))


def _described(
    source: Path | str | None,
    models: NamedModels | None,
    endpoints: "Endpoints",
    security: "Security",
    node: Node | None,
) -> str:
    from specserve.launch.triton import SECRET_REFERENCE, as_shell, launch_command
    from specserve.machine.checks import ThisMachine
    from specserve.runtime.api.manifest import Manifest, slots_of

    from ..migrations.manifest import with_footprint

    with tempfile.TemporaryDirectory(prefix="specserve-") as scratch:
        if isinstance(source, str):
            require_extra("remote", "Serving from a store")
            from ..store.transfer import published

            found, root = published(source), Path("repository")
            manifest = Manifest.parse(found.content, found.reference)
            steps = [shlex.join(["specserve", "pull", found.reference, "--out", str(root)])]
            backend, gpus, slots = manifest.backend, with_footprint(manifest).gpus, manifest.slots
        elif source and source.is_dir():
            manifest = Manifest.read(source)
            steps, root = [], source.absolute()
            backend, gpus, slots = manifest.backend, with_footprint(manifest).gpus, manifest.slots
        else:
            build = _build_for(source, models)
            steps, root = build.dry_run(Path(scratch))["steps"], Path("repository")
            recipe = build.plan.recipe
            backend, gpus = recipe.backend, build.builder.gpus
            slots = slots_of(recipe.limits.max_batch_size, recipe.instances)
        hidden = replace(security, secret=security.secret and SECRET_REFERENCE)
        launch = backend_named(backend).launch(ThisMachine(), gpus, slots)
        launch = replace(launch, environment={**launch.environment, **(node.to_environment() if node else {})})
        triton = launch_command(launch, endpoints, Path(scratch), "specserve_", hidden)
    return "\n".join([*steps, as_shell(triton, root)])
