"""The objects that keep servers running and reachable, wherever their repository comes from."""

import re
from typing import Any

from .documents import Object, digest
from .pods import PORTS, Pods

# A rollout waits this long with each new pod, so that clients look its address up before the next old pod stops.
_DISCOVERY_SECONDS = 60
_PROGRESS_SECONDS = 4 * 3600  # The first pod may have to wait for a build or a pull.
_OPENAI = "-openai"  # ends the name of the OpenAI API's Service


def deployment_name(model: str) -> str:
    """A name that must be cut or rewritten gets a digest, after two dashes, which no name that is kept has."""
    words = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")
    plain = re.sub(r"(?<=\d)\.(?=\d)", "-", model)  # Most models' names have a version such as 3.1.
    if words == plain and len(model) <= 32 and not f"-{model}".endswith(_OPENAI):
        return f"specserve-{words}"
    return f"specserve-{words[:24].strip('-')}--{digest(model)}"


def named_object(pods: Pods, version: str, kind: str, suffix: str = "", **body: Any) -> Object:
    metadata = {"name": pods.name + suffix, "labels": pods.labels()}
    namespace = {"namespace": pods.cluster.namespace} if pods.cluster.namespace else {}
    return {"apiVersion": version, "kind": kind, "metadata": metadata | namespace, **body}


def serving_objects(pods: Pods, template: Object, gpus: int, max_batch_size: int, max_queue: int) -> list[Object]:
    cluster, selector = pods.cluster, {"matchLabels": pods.labels("server")}
    # A surge pod would wait for a spare GPU, so there it is used only where a single replica must stay up.
    surges = not gpus or cluster.replicas == 1
    deployment = {
        "selector": selector,
        "strategy": {"rollingUpdate": {"maxSurge": int(surges), "maxUnavailable": int(not surges)}},
        "minReadySeconds": _DISCOVERY_SECONDS,
        "progressDeadlineSeconds": _PROGRESS_SECONDS,
        "template": template,
    }
    scaling = _autoscaling(pods, max_batch_size, max_queue)
    return [
        *([_network_policy(pods)] if cluster.network_policy else []),
        named_object(pods, "apps/v1", "Deployment", spec=deployment),
        # gRPC keeps one connection, so a cluster IP would pin each client to one pod.
        named_object(pods, "v1", "Service", spec={"clusterIP": "None", **_service(pods, "grpc", "metrics")}),
        *([named_object(pods, "v1", "Service", _OPENAI, spec=_service(pods, "openai"))] if cluster.openai else []),
        named_object(pods, "policy/v1", "PodDisruptionBudget", spec={"maxUnavailable": 1, "selector": selector}),
        named_object(pods, "autoscaling/v2", "HorizontalPodAutoscaler", spec=scaling),
        *([_pod_monitor(pods)] if cluster.pod_monitor else []),
    ]


def _service(pods: Pods, *names: str) -> Object:
    ports = [{"name": name, "port": PORTS[name], "targetPort": name} for name in names]
    return {"selector": pods.labels("server"), "ports": ports}


def _network_policy(pods: Pods) -> Object:
    """TensorRT-LLM's libraries open ports of their own, which ask for no secret, in the build's pod too."""
    ingress = [{"ports": [{"protocol": "TCP", "port": port} for port in pods.ports.values()]}]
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


def _autoscaling(pods: Pods, max_batch_size: int, max_queue: int) -> Object:
    queue = min(max_batch_size, max_queue)
    # With no queue to watch, the running requests are the signal.
    name, level = ("queue_depth", queue / 4) if queue else ("running_requests", max_batch_size * 0.75)
    target = {"type": "AverageValue", "averageValue": f"{round(1000 * level)}m"}
    return {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": pods.name},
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
