"""Kubernetes manifests that serve a pushed repository. Each pod pulls its own copy."""

from pathlib import PurePosixPath

from specserve.references import Reference
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends import backend_named

from ..errors import RecipeError
from .cluster import Cluster
from .documents import Object
from .needs import needs_of_manifest
from .pods import DATA, Pods
from .serving import deployment_name, serving_objects

_SLOWEST_PULL = 20e6  # bytes a second; a pod that is slower still is restarted


class PushedManifests:
    def __init__(self, reference: str, manifest: Manifest, cluster: Cluster) -> None:
        """`reference` is the repository's URL, with its manifest's digest."""
        check_reachable(reference, cluster)
        self._reference, self._manifest = reference, manifest
        name = cluster.name or deployment_name(manifest.name)
        self._pods = Pods(name, cluster, backend_named(manifest.backend), manifest.instances)

    def objects(self) -> list[Object]:
        pods, manifest, needs = self._pods, self._manifest, needs_of_manifest(self._manifest)
        server = pods.server(self._reference, needs.server, (needs.disk or 0) / _SLOWEST_PULL)
        server["env"] += [
            {"name": "SPECSERVE_CACHE", "value": f"{DATA}/cache"},
            {"name": "HF_HUB_OFFLINE", "value": "1"},
        ]
        if pods.cluster.store_secret:
            server["envFrom"] = [{"secretRef": {"name": pods.cluster.store_secret}}]
        server["resources"]["requests"]["ephemeral-storage"] = pods.cluster.storage
        server["volumeMounts"] += pods.user_mounts()
        pod = pods.server_pod(server, needs.server.gpus, [{"name": "data", "emptyDir": {}}, *pods.user_volumes()])
        return serving_objects(pods, pod, needs.server.gpus, manifest.max_batch_size, manifest.max_queue)


def check_reachable(url: str, cluster: Cluster) -> None:
    """Raise if the URL is a folder that the pods do not have."""
    reference = Reference.parse(url)
    folder = PurePosixPath("/", reference.path)
    if reference.scheme == "file" and not any(map(folder.is_relative_to, cluster.mounts.values())):
        raise RecipeError(
            f"{url} is a folder of this machine, which pods will not have. Push the repository to S3, GCS or Azure, "
            "or pass --mount CLAIM=FOLDER for a volume that holds it at the same path."
        )
