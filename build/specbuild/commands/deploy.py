"""`specserve deploy`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from specserve.cli.commands.gateway import drain_option
from specserve.cli.progress import say
from specserve.cli.terminal import output
from specserve.machine.packages import install_command, missing_modules, require_extra
from specserve.runtime.backends import BACKENDS

from ..deploy.cluster import NAME_LENGTH, USUAL_CPUS, Cluster, bytes_in, in_gib
from ..errors import RecipeError
from ..store.references import is_url
from .options import ModelsPath, backend_option, gpu_option

if TYPE_CHECKING:
    from ..deploy.needs import Needs
    from ..deploy.pods import Object
    from ..recipe import Recipe


class _Matching(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, pattern: str, meaning: str) -> None:
        self.name, self._pattern, self._meaning = name, pattern, meaning

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value, re.ASCII):
            self.fail(f"{value!r} is not {self._meaning}.", param, ctx)
        return value


class _Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not bytes_in(value):
            why = " Kubernetes has no unit K, and reads Ki as 1,024 bytes." if value.endswith("K") else ""
            self.fail(f"{value!r} is not a size above zero, such as 200Gi.{why}", param, ctx)
        return value


_WORD = r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?"
_NAME = _Matching("name", _WORD, "a Kubernetes name: lower-case letters, digits, '-' and '.'")
_SIZE = _Size()
_LABEL = _Matching("key=value", r"\w[\w./-]*=[\w.-]{0,63}", "a label, as in nvidia.com/gpu.product=NVIDIA-L4")
_MOUNT = _Matching("claim=folder", rf"{_WORD}=/[^:\n]+", "a volume claim and an absolute folder, as in models=/models")
_TOLERATION = _Matching(
    "taint",
    r"\w[\w./-]*(=[\w.-]{0,63})?(:(NoSchedule|PreferNoSchedule|NoExecute))?",
    "KEY[=VALUE][:EFFECT], as in dedicated=llm:NoSchedule. The effects are NoSchedule, PreferNoSchedule and NoExecute",
)
_PAIRS = ("node_selector", "mounts", "pod_labels", "pod_monitor_labels")
_FOR_RECIPES = ("backend", "gpu", "plan", "storage_class", "hub_secret")


@click.command()
@click.argument("source", metavar="RECIPE|URL", type=ModelsPath(dir_okay=False))
@backend_option
@gpu_option
@click.option(
    "--plan/--no-plan",
    default=True,
    help="Read the recipe's checkpoints, to check it, pin its revisions and size the pods. On by default.",
)
@click.option(
    "--image",
    type=_Matching("image", r"\w[\w.:/@-]*", "an image"),
    help="The pods' container image, which you build from the Dockerfile's target for the backend.",
)
@click.option(
    "--name",
    type=_Matching(
        "name",
        rf"[a-z]([-a-z0-9]{{0,{NAME_LENGTH - 2}}}[a-z0-9])?",
        f"a name of at most {NAME_LENGTH} lower-case letters, digits and '-', with a letter first",
    ),
    help="The name of the Deployment and its Service. By default it is made from the model's name.",
)
@click.option("--namespace", type=_NAME, help="The Kubernetes namespace. By default kubectl's current one.")
@click.option("--replicas", default=2, show_default=True, type=click.IntRange(1), help="The fewest pods to run.")
@click.option(
    "--max-replicas", type=click.IntRange(1), help="The most pods to scale up to. By default four times --replicas."
)
@click.option(
    "--cpus",
    default=USUAL_CPUS,
    type=click.IntRange(1),
    help=f"The CPU cores for each pod. By default {USUAL_CPUS}, or as many as the engine keeps busy.",
)
@click.option("--memory", type=_SIZE, help="The memory to request for each pod. By default it is estimated.")
@click.option(
    "--storage",
    default="200Gi",
    type=_SIZE,
    help="The size of the shared volume, or with a URL of each pod's own disk. "
    "By default it is estimated, and a shared volume gets at least 200Gi.",
)
@click.option("--storage-class", type=_NAME, help="The shared volume's storage class, which must allow ReadWriteMany.")
@click.option("--node-selector", multiple=True, type=_LABEL, help="Run only on nodes with this label. May be repeated.")
@click.option(
    "--toleration",
    "tolerations",
    multiple=True,
    type=_TOLERATION,
    help="Tolerate this taint, written as KEY[=VALUE][:EFFECT]. May be repeated.",
)
@click.option(
    "--pod-label", "pod_labels", multiple=True, type=_LABEL, help="Add this label to every pod. May be repeated."
)
@click.option("--service-account", type=_NAME, help="The pods' identity, which may give them access to the store.")
@click.option(
    "--image-pull-secret",
    "image_pull_secrets",
    multiple=True,
    type=_NAME,
    help="A Secret with the image registry's credentials. May be repeated.",
)
@click.option(
    "--store-secret",
    type=_NAME,
    help="With a URL, a Secret whose keys become the environment variables for the store's credentials.",
)
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    type=_MOUNT,
    help="Mount this volume claim at this folder, for files that the pods read. May be repeated.",
)
@click.option("--secret", type=_NAME, help="A Secret whose key `secret` is the shared secret.")
@click.option("--tls-secret", type=_NAME, help="A TLS Secret, with tls.crt and tls.key.")
@click.option("--mutual-tls", is_flag=True, help="Admit only clients signed by that Secret's ca.crt.")
@click.option(
    "--allow-anonymous", is_flag=True, help="Serve everyone in the cluster, with no --secret or --mutual-tls."
)
@click.option(
    "--network-policy/--no-network-policy",
    default=True,
    help="Add a NetworkPolicy that admits every caller to the served ports, and none to any other. On by default.",
)
@click.option(
    "--hub-secret",
    default="huggingface",
    show_default=True,
    type=_NAME,
    help="A Secret whose key `token` is the Hugging Face token. It need not exist.",
)
@click.option("--openai", is_flag=True, help="Also serve the OpenAI API, behind a Service of its own.")
@click.option("--pod-monitor", is_flag=True, help="Add a PodMonitor, which needs the Prometheus Operator.")
@click.option(
    "--pod-monitor-label",
    "pod_monitor_labels",
    multiple=True,
    type=_LABEL,
    help="A label by which your Prometheus selects PodMonitors. May be repeated.",
)
@drain_option
def deploy(source: str, backend: str | None, gpu: str | None, plan: bool, **settings: Any) -> None:
    """Print Kubernetes manifests that serve a model.

    With a URL, the pods pull a repository that was pushed there. With a recipe, a Job builds it in the cluster first.

    \b
      specserve deploy s3://models/llama --image registry.example.com/specserve:gpu --secret llm | kubectl apply -f -
      specserve deploy recipe.yaml --image registry.example.com/specserve:gpu --secret llm | kubectl apply -f -
    """
    from ..deploy.serving import to_yaml

    settings["max_replicas"] = settings["max_replicas"] or 4 * settings["replicas"]
    settings["cpus"] = settings["cpus"] if _given("cpus") else None
    settings |= {key: dict(pair.split("=", 1) for pair in settings[key]) for key in _PAIRS}
    cluster = Cluster(**settings)
    if cluster.max_replicas < cluster.replicas:
        raise click.UsageError(f"--max-replicas is {cluster.max_replicas}, below --replicas ({cluster.replicas}).")
    if cluster.mutual_tls and not cluster.tls_secret:
        raise click.UsageError("--mutual-tls needs --tls-secret.")
    if cluster.pod_monitor_labels and not cluster.pod_monitor:
        raise click.UsageError("--pod-monitor-label needs --pod-monitor.")
    objects = _of_url(source, cluster) if is_url(source) else _of_recipe(Path(source), backend, gpu, plan, cluster)
    output(to_yaml(objects), nl=False)


def _refuse_if_open(cluster: Cluster) -> None:
    if not (cluster.secret or cluster.mutual_tls or cluster.allow_anonymous):
        raise click.UsageError(
            "Anything in the cluster could use the model. Pass --secret NAME, for a Secret whose key `secret` is the "
            "shared secret, or --tls-secret NAME with --mutual-tls. To serve everyone, pass --allow-anonymous."
        )


def _of_url(url: str, cluster: Cluster) -> list["Object"]:
    from specserve.runtime.api.manifest import Manifest

    from ..deploy.needs import needs_of_manifest
    from ..deploy.serving import check_reachable, pushed_objects

    if flags := _given(*_FOR_RECIPES):
        raise click.UsageError(f"{flags[0]} is for a recipe, and a pushed repository is already built. Remove it.")
    check_reachable(url, cluster)
    _refuse_if_open(cluster)
    require_extra("remote", "Deploying a pushed repository")
    from ..store.transfer import published

    found = published(url)
    manifest = Manifest.parse(found.content, found.reference)
    cluster = _sized(cluster, needs := needs_of_manifest(manifest), least_disk=0)
    _warn_of_few_cores(cluster, needs)
    say(f"Pods will serve {found.reference}")
    if not (cluster.store_secret or cluster.service_account or found.reference.startswith("file:")):
        say("Warning: Without --store-secret or --service-account, pods have only their node's access to the store.")
    _warn_if_nodes_may_differ(manifest.backend, cluster)
    _describe_groups(manifest.nodes, cluster)
    return pushed_objects(found.reference, manifest, cluster)


def _of_recipe(path: Path, backend: str | None, gpu: str | None, plan: bool, cluster: Cluster) -> list["Object"]:
    from ..deploy.building import RecipeDeployment, recipe_files
    from ..deploy.needs import needs_of_recipe
    from ..recipe import load_recipe

    if cluster.store_secret:
        raise click.UsageError("--store-secret is for a pushed repository. Give its URL, or see --hub-secret.")
    recipe, needs = load_recipe(path, backend, gpu, elsewhere=[*cluster.mounts.values()]), None
    recipe_files(recipe, cluster.mounts.values())  # A file that pods will lack is refused before the hub is asked.
    _refuse_if_open(cluster)
    if plan:
        recipe, needs = _resolved(recipe, cluster)
    if needs:
        # A claim cannot shrink, so one that was made with the default size must never be asked to.
        cluster = _sized(cluster, needs, least_disk=bytes_in(Cluster.storage) or 0)
        if needs.build.gpus > needs.server.gpus:
            say(
                f"Warning: Calibration needs {needs.build.gpus} GPUs on one node, and a server only "
                f"{needs.server.gpus}. The Job must find them free while the servers hold theirs and wait. "
                "If the cluster has none to spare, build elsewhere, push, and deploy the URL."
            )
    _warn_of_few_cores(cluster, needs or needs_of_recipe(recipe))
    _warn_if_nodes_may_differ(recipe.backend, cluster)
    _describe_groups(recipe.target.nodes, cluster)
    return RecipeDeployment(recipe, cluster, needs).objects()


def _resolved(recipe: "Recipe", cluster: Cluster) -> tuple["Recipe", "Needs | None"]:
    from ..deploy.sources import named_sources

    needs = None
    if missing_modules("build"):
        say(f"Warning: Checking the recipe needs the [build] extra. {install_command('build')}")
    else:
        from ..deploy.resolution import resolve

        found = resolve(recipe, cluster.node_selector)
        recipe, needs = found.recipe, found.needs
        for finding in found.findings:
            say(finding.labelled)
    for role, spec in named_sources(recipe).items():
        if not spec.is_local:
            if not re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
                raise RecipeError(
                    f"The {role} {spec.model} cannot be pinned to a commit from here, so the pods could build other "
                    f"weights than you expect. Fix the cause above, set {role}.revision to a full commit hash, "
                    "or pass --no-plan to deploy it unpinned."
                )
            say(f"The {role} {spec.model} is pinned to {spec.revision}.")
    if not needs and len(_given("memory", "storage")) < 2:
        say("Warning: Nothing is sized for these models. Pass --memory and --storage.")
    return recipe, needs


def _sized(cluster: Cluster, needs: "Needs", least_disk: float) -> Cluster:
    """A size that was given is kept, with a warning if it looks too small."""
    disk, memory = needs.disk or 0, max(needs.server.memory or 0, needs.build.memory or 0)
    for name, size, needed in (("storage", cluster.storage, disk), ("memory", cluster.memory, memory)):
        if size and _given(name) and (bytes_in(size) or 0) < needed:
            say(f"Warning: --{name} is {size}, below the estimate of {in_gib(needed)}. Raise it, or leave it out.")
    return cluster if _given("storage") else replace(cluster, storage=in_gib(max(disk, least_disk)))


def _given(*names: str) -> list[str]:
    """The flags of those of these options that the user gave."""
    context = click.get_current_context()
    given = [name for name in names if context.get_parameter_source(name) is not ParameterSource.DEFAULT]
    return ["/".join([*each.opts, *each.secondary_opts]) for each in context.command.params if each.name in given]


def _warn_of_few_cores(cluster: Cluster, needs: "Needs") -> None:
    if cluster.cpus and cluster.cpus < (busy := needs.server.busy_cores):
        say(f"Warning: --cpus is {cluster.cpus}, but a server keeps {busy} cores busy. Raise it, or leave it out.")


def _warn_if_nodes_may_differ(backend: str, cluster: Cluster) -> None:
    if BACKENDS[backend].builds_on_gpu and not cluster.node_selector:
        say("Warning: An engine runs only on the model of GPU that built it. If nodes differ, pass --node-selector.")


def _describe_groups(nodes: int, cluster: Cluster) -> None:
    if nodes > 1:
        say(f"Note: Each replica is a group of {nodes} pods, so the cluster needs LeaderWorkerSet 0.6 or later.")
    if nodes > 1 and not cluster.network_policy:
        say(
            "Warning: The ports between a group's pods take no secret, and whoever reaches them can run code there. "
            "With --no-network-policy, a policy of your own must close them to all other pods."
        )
