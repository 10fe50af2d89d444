"""`specserve deploy`."""

import re
from pathlib import Path
from typing import Any

import click

from specserve.commands.gateway import drain_option
from specserve.progress import say
from specserve.runtime.backends import BACKENDS

from .options import RECIPE, backend_option


class _Matching(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, pattern: str, meaning: str) -> None:
        self.name, self._pattern, self._meaning = name, pattern, meaning

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value, re.ASCII):
            self.fail(f"{value!r} is not {self._meaning}.", param, ctx)
        return value


_WORD = r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?"
_NAME = _Matching("name", _WORD, "a Kubernetes name: lower-case letters, digits, '-' and '.'")
_SIZE = _Matching("size", r"\d+(\.\d+)?[KMGT]i?", "a size such as 200Gi")
_LABEL = _Matching("key=value", r"\w[\w./-]*=[\w.-]{0,63}", "a label, as in nvidia.com/gpu.product=NVIDIA-L4")
_MOUNT = _Matching("claim=folder", rf"{_WORD}=/[^:\n]+", "a volume claim and an absolute folder, as in models=/models")


@click.command()
@click.argument("recipe", type=RECIPE)
@backend_option
@click.option(
    "--image",
    type=_Matching("image", r"\w[\w.:/@-]*", "an image"),
    help="Your build of the Dockerfile's target for the backend.",
)
@click.option("--namespace", type=_NAME, help="By default kubectl's.")
@click.option("--replicas", default=2, show_default=True, type=click.IntRange(1), help="The fewest pods.")
@click.option("--max-replicas", type=click.IntRange(1), help="The most pods. By default four times the fewest.")
@click.option("--cpus", default=4, show_default=True, type=click.IntRange(1), help="For each pod.")
@click.option("--memory", type=_SIZE, help="To request for each pod.")
@click.option(
    "--storage", default="200Gi", show_default=True, type=_SIZE, help="The shared volume, for weights and engines."
)
@click.option("--storage-class", type=_NAME, help="One that allows ReadWriteMany.")
@click.option("--node-selector", multiple=True, type=_LABEL, help="Use only such nodes. May be repeated.")
@click.option(
    "--mount", "mounts", multiple=True, type=_MOUNT, help="A volume with the recipe's folders. May be repeated."
)
@click.option("--secret", type=_NAME, help="A Secret whose key `secret` is the shared secret.")
@click.option("--tls-secret", type=_NAME, help="A TLS Secret, with tls.crt and tls.key.")
@click.option("--mutual-tls", is_flag=True, help="Admit only clients signed by that Secret's ca.crt.")
@click.option(
    "--hub-secret",
    default="huggingface",
    show_default=True,
    type=_NAME,
    help="A Secret whose key `token` is HF_TOKEN, if it exists.",
)
@click.option("--openai", is_flag=True, help="Also serve the OpenAI API, behind a Service of its own.")
@drain_option
def deploy(recipe: Path, backend: str | None, **settings: Any) -> None:
    """Print Kubernetes manifests that build a recipe and serve it.

    \b
      specserve deploy recipe.yaml --image registry.example.com/specserve:gpu | kubectl apply -f -
    """
    from ..deploy.kubernetes import Cluster, Manifests, to_yaml
    from ..recipe import load_recipe

    settings["max_replicas"] = settings["max_replicas"] or 4 * settings["replicas"]
    settings |= {key: dict(pair.split("=", 1) for pair in settings[key]) for key in ("node_selector", "mounts")}
    cluster, loaded = Cluster(**settings), load_recipe(recipe, backend, elsewhere=[*settings["mounts"].values()])
    if cluster.max_replicas < cluster.replicas:
        raise click.UsageError(f"--max-replicas is {cluster.max_replicas}, below --replicas ({cluster.replicas}).")
    if cluster.mutual_tls and not cluster.tls_secret:
        raise click.UsageError("--mutual-tls needs --tls-secret.")
    click.echo(to_yaml(Manifests(loaded, cluster).objects()), nl=False)
    if not (cluster.secret or cluster.mutual_tls):
        say("Warning: Without --secret or --mutual-tls, anything in the cluster can use the model.")
    if BACKENDS[loaded.backend].builds_on_gpu and not cluster.node_selector:
        say("Warning: An engine runs only on the model of GPU that built it. If nodes differ, pass --node-selector.")
