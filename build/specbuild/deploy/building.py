"""The Kubernetes objects that build a recipe once, on a shared volume, and serve it from several pods."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import yaml

from specserve.bench.prompts import read_prompts
from specserve.cli.text_files import read_text
from specserve.runtime.backends import BACKENDS

from ..errors import RecipeError
from ..recipe import Recipe
from .cluster import Cluster
from .needs import Needs, needs_of_recipe
from .pods import DATA, Object, Pods, from_secret
from .serving import deployment_name, digest, named_object, serving_objects
from .sources import named_sources

Files = dict[str, str]
_CALIBRATION_BYTES = 900_000
# `kubectl apply` copies an object, as JSON, into an annotation of at most 256 KiB. The rest is for its metadata.
_CONFIG_MAP_BYTES = 250_000
# The pods' shell scripts. Names and paths reach them as arguments, and never as part of their text.
# $0 is the repository, at the top of the shared volume.
_IF_WRITABLE = """\
test -w "${0%/*}" && exec "$@"
echo "Error: User $(id -u) cannot write to the shared volume at ${0%/*}," \\
  "which has $(stat -c 'owner %u, group %g and mode %a' "${0%/*}")." \\
  "Its storage ignores the pod's fsGroup, as NFS and many other ReadWriteMany volumes do, or is read-only." \\
  "Run 'chown $(id -u):$(id -g)' on the volume's top folder, choose a --storage-class that sets the owner," \\
  "or push the repository and deploy its URL, which needs no shared volume." >&2
exit 1
"""
_BUILD_ONCE = 'test -f "$0/manifest.json" || exec specserve build /recipe/recipe.yaml --out "$0"'
_WAIT = """\
test -f "$0/manifest.json" || echo "Waiting for the build Job, which needs $1 free GPUs on one node." >&2
until test -f "$0/manifest.json"; do sleep 2; done
"""
# $0 holds the parts NAME.000, NAME.001 and so on, and $1 gets each NAME.
_JOIN = """\
for first in "$0"/*.000; do
  name=${first##*/}
  cat "${first%.000}".[0-9][0-9][0-9] > "$1/${name%.000}" || exit
done
shift
exec "$@"
"""


class RecipeDeployment:
    def __init__(self, recipe: Recipe, cluster: Cluster, needs: Needs | None = None) -> None:
        """`needs` comes from `resolution.resolve`. Without it, pods request only the recipe's GPUs."""
        self._limits, self._cluster, self._needs = recipe.limits, cluster, needs or needs_of_recipe(recipe)
        name = cluster.name or deployment_name(recipe.model_name)
        self._pods = Pods(name, cluster, BACKENDS[recipe.backend], recipe.instances, recipe.target.nodes)
        files = recipe_files(recipe, cluster.mounts.values())
        # Another recipe or image gets another repository, so that running pods keep theirs.
        version = digest(files, self._pods.image, cluster.node_selector)
        self._repository = f"{DATA}/repository-{version}"
        contents = in_config_maps(files)
        self._is_split = len(contents) > 1
        self._config_maps = {f"-{version}" + f"-{n}" * self._is_split: data for n, data in enumerate(contents)}

    def objects(self) -> list[Object]:
        pods, cluster, limits = self._pods, self._cluster, self._limits
        claim: Object = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": cluster.storage}}}
        claim |= {"storageClassName": cluster.storage_class} if cluster.storage_class else {}
        job = {"backoffLimit": 1, "template": self._build_pod()}
        return [
            *(named_object(pods, "v1", "ConfigMap", n, immutable=True, data=d) for n, d in self._config_maps.items()),
            named_object(pods, "v1", "PersistentVolumeClaim", spec=claim),
            named_object(pods, "batch/v1", "Job", f"-build-{digest(job)}", spec=job),  # a Job cannot be changed
            *serving_objects(
                pods, self._server_pod(), self._needs.server.gpus, limits.max_batch_size, limits.max_queue
            ),
        ]

    def _build_pod(self) -> Object:
        gpus = max(self._needs.build.gpus, self._needs.server.gpus)  # It tolerates the nodes that will serve.
        return self._pods.pod("build", gpus, self._build_volumes(), containers=[self._builder()], restartPolicy="Never")

    def _server_pod(self) -> Object:
        """Pods that waited for the Job would hold the GPUs that it needs, so whichever starts first builds.

        But a pod keeps all that its init container asked for, so it leaves a build on more GPUs to the Job.
        """
        pods, needs = self._pods, self._needs
        if needs.build.gpus > needs.server.gpus:
            waiting = self._if_writable("sh", "-c", _WAIT, self._repository, str(needs.build.gpus))
            first, volumes = pods.container("wait", waiting, replace(needs.server, gpus=0)), [self._shared_volume()]
        else:
            first, volumes = self._builder(), self._build_volumes()
        server = pods.server(self._repository, needs.server)
        return pods.server_pod(server, needs.server.gpus, volumes, initContainers=[first])

    def _builder(self) -> Object:
        command = self._if_writable("flock", f"{self._repository}.lock", "sh", "-c", _BUILD_ONCE, self._repository)
        mounts = [{"name": "recipe", "mountPath": "/recipe"}]
        if self._is_split:
            command = ["sh", "-c", _JOIN, "/recipe-parts", "/recipe", *command]
            mounts.append({"name": "recipe-parts", "mountPath": "/recipe-parts"})
        builder = self._pods.container("build", command, self._needs.build)
        builder["env"] = [from_secret("HF_TOKEN", self._cluster.hub_secret, "token", optional=True)]
        builder["volumeMounts"] += [*mounts, *self._pods.user_mounts()]
        return builder

    def _if_writable(self, *command: str) -> list[str]:
        return ["sh", "-c", _IF_WRITABLE, self._repository, *command]

    def _shared_volume(self) -> Object:
        return {"name": "data", "persistentVolumeClaim": {"claimName": self._pods.name}}

    def _build_volumes(self) -> list[Object]:
        sources = [{"configMap": {"name": self._pods.name + suffix}} for suffix in self._config_maps]
        parts = [{"name": "recipe", "emptyDir": {}}, {"name": "recipe-parts", "projected": {"sources": sources}}]
        recipe = parts if self._is_split else [{"name": "recipe", **sources[0]}]
        return [self._shared_volume(), *recipe, *self._pods.user_volumes()]


def recipe_files(recipe: Recipe, mounted: Collection[str]) -> Files:
    """The recipe as the pods will read it, with the files that it names outside the `mounted` folders."""
    data, files = recipe.model_dump(exclude_unset=True), Files()

    def is_lacking(path: str | None) -> bool:
        return Path(path or "").is_absolute() and not any(map(Path(path or "").is_relative_to, mounted))

    def refusal(key: str, path: object, limit: str = "") -> RecipeError:
        advice = "Put it on a volume, and pass --mount CLAIM=FOLDER."
        return RecipeError(f"{key} is {path}, which pods will not have{limit}. {advice}")

    for key, named in named_sources(recipe).items():
        if is_lacking(named.model):
            raise refusal(f"{key}.model", named.model)
    for role in ("target", "draft"):
        if is_lacking((data.get(role) or {}).get("calibration")):
            path = Path(data[role]["calibration"])
            if path.stat().st_size + sum(map(len, files.values())) > _CALIBRATION_BYTES:
                limit = f": the manifests carry at most {_CALIBRATION_BYTES} bytes of texts"
                raise refusal(f"{role}.calibration", path, limit)
            name = data[role]["calibration"] = f"{role}-calibration{re.sub(r'[^a-z.]', '', path.suffix.lower())}"
            read_prompts(path)  # A file that the build would refuse is refused before there is a pod.
            files[name] = read_text(path)
    return {"recipe.yaml": yaml.safe_dump(data, sort_keys=False), **files}


def in_config_maps(files: Files) -> list[Files]:
    """The files in one ConfigMap if they fit. Otherwise each part NAME.000, NAME.001 and so on has its own."""
    if _fits(files):
        return [files]
    return [{f"{name}.{n:03}": part} for name, text in files.items() for n, part in enumerate(_parts(text))]


def _parts(text: str) -> list[str]:
    half = len(text) // 2
    return [text] if _fits(text) else [*_parts(text[:half]), *_parts(text[half:])]


def _fits(content: Files | str) -> bool:
    """Go's JSON writes five more characters as escapes of six bytes than Python's does."""
    text = json.dumps(content, ensure_ascii=False)
    return len(text.encode()) + 5 * sum(map(text.count, "<>&\u2028\u2029")) <= _CONFIG_MAP_BYTES
