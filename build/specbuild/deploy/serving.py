"""The objects that keep servers running and reachable. A pushed repository needs no others."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends import backend_named

from ..errors import RecipeError
from ..store.references import Reference
from . import groups
from .cluster import Cluster
from .needs import needs_of_manifest
from .pods import DATA, PORTS, Object, Pods

# A rollout waits this long with each new pod, so that clients look its address up before the next old pod stops.
_DISCOVERY_SECONDS = 60
_PROGRESS_SECONDS = 4 * 3600  # The first pod may have to wait for a build or a pull.
_OPENAI = "-openai"  # ends the name of the OpenAI API's Service
_SLOWEST_PULL = 20e6  # bytes a second; a pod that is slower still is restarted


def pushed_objects(reference: str, manifest: Manifest, cluster: Cluster) -> list[Object]:
    """Each pod pulls its own copy of the repository. `reference` is its URL, with its manifest's digest."""
    name, needs = cluster.name or deployment_name(manifest.name), needs_of_manifest(manifest)
    pods = Pods(name, cluster, backend_named(manifest.backend), manifest.instances, manifest.nodes)
    server = pods.server(reference, needs.server, (needs.disk or 0) / _SLOWEST_PULL)
    server["env"] += [{"name": "SPECSERVE_CACHE", "value": f"{DATA}/cache"}, {"name": "HF_HUB_OFFLINE", "value": "1"}]
    if cluster.store_secret:
        server["envFrom"] = [{"secretRef": {"name": cluster.store_secret}}]
    server["resources"]["requests"]["ephemeral-storage"] = cluster.storage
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


def deployment_name(model: str) -> str:
    """A name that must be cut or rewritten ends in two dashes and a digest, so it cannot clash with a plain name."""
    words = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")
    plain = re.sub(r"(?<=\d)\.(?=\d)", "-", model)  # Most models' names have a version such as 3.1.
    if words == plain and len(model) <= 32 and not f"-{model}".endswith((_OPENAI, groups.SUFFIX)):
        return f"specserve-{words}"
    return f"specserve-{words[:24].strip('-')}--{digest(model)}"


def named_object(pods: Pods, version: str, kind: str, suffix: str = "", **body: Any) -> Object:
    metadata = {"name": pods.name + suffix, "labels": pods.labels()}
    namespace = {"namespace": pods.cluster.namespace} if pods.cluster.namespace else {}
    return {"apiVersion": version, "kind": kind, "metadata": metadata | namespace, **body}


def serving_objects(pods: Pods, template: Object, gpus: int, max_batch_size: int, max_queue: int) -> list[Object]:
    cluster, workload = pods.cluster, _workload(pods, template, gpus)
    # The loss of any pod takes its whole group down, so the budget counts workers too, and allows one group at a time.
    budget = {"maxUnavailable": 1, "selector": _serving_pods(pods)}
    scaling = _autoscaling(pods, workload, max_batch_size, max_queue)
    return [
        *([_network_policy(pods)] if cluster.network_policy else []),
        workload,
        # gRPC keeps one connection, so a cluster IP would pin each client to one pod.
        named_object(pods, "v1", "Service", spec={"clusterIP": "None", **_service(pods, "grpc", "metrics")}),
        *([named_object(pods, "v1", "Service", _OPENAI, spec=_service(pods, "openai"))] if cluster.openai else []),
        named_object(pods, "policy/v1", "PodDisruptionBudget", spec=budget),
        named_object(pods, "autoscaling/v2", "HorizontalPodAutoscaler", spec=scaling),
        *([_pod_monitor(pods)] if cluster.pod_monitor else []),
    ]


def _workload(pods: Pods, template: Object, gpus: int) -> Object:
    # A surge pod would wait for a spare GPU, so there it is used only where a single replica must stay up.
    surges = not gpus or pods.cluster.replicas == 1
    rolling = {"maxSurge": int(surges), "maxUnavailable": int(not surges)}
    if pods.nodes > 1:
        spec = groups.group_spec(pods, template, rolling)
        return named_object(pods, groups.API_VERSION, groups.KIND, groups.SUFFIX, spec=spec)
    deployment = {
        "selector": _serving_pods(pods),
        "strategy": {"rollingUpdate": rolling},
        "minReadySeconds": _DISCOVERY_SECONDS,
        "progressDeadlineSeconds": _PROGRESS_SECONDS,
        "template": template,
    }
    return named_object(pods, "apps/v1", "Deployment", spec=deployment)


def _serving_pods(pods: Pods) -> Object:
    """A selector of the servers, and of their workers if they have any."""
    if pods.nodes == 1:
        return {"matchLabels": pods.labels("server")}
    either = {"key": "app.kubernetes.io/component", "operator": "In", "values": ["server", "worker"]}
    return {"matchLabels": pods.labels(), "matchExpressions": [either]}


def _service(pods: Pods, *names: str) -> Object:
    ports = [{"name": name, "port": PORTS[name], "targetPort": name} for name in names]
    return {"selector": pods.labels("server"), "ports": ports}


def _network_policy(pods: Pods) -> Object:
    """The engines' libraries open ports of their own, which ask for no secret, in the build's pod too."""
    ingress: list[Object] = [{"ports": [{"protocol": "TCP", "port": port} for port in pods.ports.values()]}]
    if pods.nodes > 1:  # The nodes talk on ports that they choose as they start.
        ingress.append({"from": [{"podSelector": _serving_pods(pods)}]})
    spec = {"podSelector": {"matchLabels": pods.labels()}, "policyTypes": ["Ingress"], "ingress": ingress}
    return named_object(pods, "networking.k8s.io/v1", "NetworkPolicy", spec=spec)


def _pod_monitor(pods: Pods) -> Object:
    spec = {
        "selector": {"matchLabels": pods.labels("server")},
        "jobLabel": "app.kubernetes.io/name",  # so the job is `specserve`
        "podMetricsEndpoints": [{"port": "metrics", "path": "/metrics", "interval": "15s"}],
    }
    monitor = named_object(pods, "monitoring.coreos.com/v1", "PodMonitor", spec=spec)
    monitor["metadata"]["labels"] |= pods.cluster.pod_monitor_labels
    return monitor


def _autoscaling(pods: Pods, workload: Object, max_batch_size: int, max_queue: int) -> Object:
    queue = min(max_batch_size, max_queue)
    # With no queue to watch, the running requests are the signal.
    name, level = ("queue_depth", queue / 4) if queue else ("running_requests", max_batch_size * 0.75)
    target = {"type": "AverageValue", "averageValue": f"{round(1000 * level)}m"}
    return {
        "scaleTargetRef": {key: workload[key] for key in ("apiVersion", "kind")}
        | {"name": workload["metadata"]["name"]},
        "minReplicas": pods.cluster.replicas,
        "maxReplicas": pods.cluster.max_replicas,
        "metrics": [{"type": "Pods", "pods": {"metric": {"name": f"specserve_{name}"}, "target": target}}],
        # An empty queue does not mean that a replica is spare, and one takes minutes to come back.
        "behavior": {
            "scaleDown": {
                "stabilizationWindowSeconds": 900,
                "policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}],
            }
        },
    }


def to_yaml(objects: list[Object]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
            # Kubernetes reads more words as numbers and booleans than PyYAML does, such as 1e3 and y.
            risky = tag.endswith(":str") and re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", value)
            return super().represent_scalar(tag, value, "|" if "\n" in value else '"' if risky else style)

    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=120)


def digest(*values: object) -> str:
    """A suffix for the name of an object that cannot be changed."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]
