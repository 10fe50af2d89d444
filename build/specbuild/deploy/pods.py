"""Pod templates and their containers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specserve.runtime.api.access import SECRET_VARIABLE
from specserve.runtime.backends.record import Backend

from .cluster import MIB, Cluster, in_gib
from .needs import Resources, shared_memory

Object = dict[str, Any]  # a Kubernetes object, or a part of one

PORTS = {"grpc": 8001, "http": 8000, "metrics": 8002, "openai": 8080}
DATA, _SCRATCH = "/data", "/tmp"

# A pod that is told to stop serves on until it has left the cluster's DNS, which caches an answer for 30 seconds.
_UNLISTING_SECONDS = 35
_EXIT_SECONDS = 15  # after the drain
_LOADING_SECONDS, _PROBE_SECONDS = 3600, 10
_SLOWEST_LOAD = 100e6  # bytes a second, from a volume that many pods read at once
_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "runAsGroup": 1000,
    "fsGroup": 1000,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class Pods:
    """Makes the pods of one deployment. Each has a volume `data`, which the caller supplies."""

    name: str
    cluster: Cluster
    backend: Backend
    instances: int
    nodes: int = 1  # of each replica

    @property
    def image(self) -> str:
        return self.cluster.image or self.backend.image

    @property
    def ports(self) -> dict[str, int]:
        """The ports that other pods may call."""
        return {name: PORTS[name] for name in ("grpc", "metrics", *["openai"] * self.cluster.openai)}

    def labels(self, component: str | None = None) -> dict[str, str]:
        labels = {"name": "specserve", "instance": self.name, "component": component}
        return {f"app.kubernetes.io/{key}": value for key, value in labels.items() if value}

    def pod(self, component: str, gpus: int, volumes: Sequence[Object], **spec: object) -> Object:
        cluster = self.cluster
        shm = {"medium": "Memory", "sizeLimit": f"{shared_memory(self.instances, gpus, self.nodes) // MIB}Mi"}
        tolerations = ["nvidia.com/gpu:NoSchedule"] * bool(gpus) + list(cluster.tolerations)
        optional = {
            "serviceAccountName": cluster.service_account,
            "imagePullSecrets": [{"name": name} for name in dict.fromkeys(cluster.image_pull_secrets)],
            "nodeSelector": dict(cluster.node_selector),
            "tolerations": [_toleration(text) for text in dict.fromkeys(tolerations)],
        }
        volumes = [*volumes, {"name": "shm", "emptyDir": shm}, {"name": "scratch", "emptyDir": {}}]
        spec |= {"volumes": volumes, "securityContext": _SECURITY}
        # Workload identity brings a token of its own. Service links would add variables whose names start like ours.
        spec |= {"automountServiceAccountToken": False, "enableServiceLinks": False}
        spec |= {key: value for key, value in optional.items() if value}
        return {"metadata": {"labels": {**cluster.pod_labels, **self.labels(component)}}, "spec": spec}

    def server_pod(self, server: Object, gpus: int, volumes: Sequence[Object], **spec: object) -> Object:
        cluster = self.cluster
        tls = [{"name": "tls", "secret": {"secretName": cluster.tls_secret}}] if cluster.tls_secret else []
        grace = _UNLISTING_SECONDS + math.ceil(cluster.drain_timeout) + _EXIT_SECONDS
        pod = self.pod(
            "server", gpus, [*volumes, *tls], **spec, containers=[server], terminationGracePeriodSeconds=grace
        )
        if not cluster.pod_monitor:  # With both, Prometheus would scrape each pod twice.
            scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORTS["metrics"])}
            pod["metadata"]["annotations"] = scrape
        return pod

    def container(self, name: str, command: list[str], resources: Resources) -> Object:
        cluster, gpus = self.cluster, resources.gpus
        memory = cluster.memory or (resources.memory and in_gib(resources.memory))
        cpus, entrypoint = cluster.cpus or resources.cpus(cluster.openai), self.backend.entrypoint
        mounts = {"data": DATA, "shm": "/dev/shm", "scratch": _SCRATCH}
        return {
            "name": name,
            "image": self.image,
            **({"command": _through_entrypoint(entrypoint), "args": command} if entrypoint else {"command": command}),
            "resources": {
                "requests": {"cpu": cpus} | ({"memory": memory} if memory else {}),
                "limits": {"nvidia.com/gpu": gpus} if gpus else {"cpu": cpus},  # It sets the thread count.
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",  # `kubectl describe` then shows why it failed
            "volumeMounts": [{"name": volume, "mountPath": path} for volume, path in mounts.items()],
        }

    def server(self, source: str, resources: Resources, pulling_seconds: float = 0) -> Object:
        cluster = self.cluster
        command = ["specserve", "serve", _literal(source), "--host=0.0.0.0", "--metrics-host=0.0.0.0"]
        command += [
            f"--drain-timeout={cluster.drain_timeout:g}",
            *[f"--openai-port={PORTS['openai']}"] * cluster.openai,
            *["--allow-anonymous"] * cluster.allow_anonymous,
        ]
        health = ["specserve", "health", "--timeout=25"]
        if cluster.tls_secret:
            command += ["--tls-cert=/tls/tls.crt", "--tls-key=/tls/tls.key"]
            command += ["--tls-client-ca=/tls/ca.crt"] * cluster.mutual_tls
            command.append(f"--http-port={PORTS['http']}")  # on loopback, for the probes, which have no certificate
            health.append(f"--url=http://127.0.0.1:{PORTS['http']}")
        server = self.container("server", command, resources)
        server["volumeMounts"] += [{"name": "tls", "mountPath": "/tls", "readOnly": True}] * bool(cluster.tls_secret)
        probe = {"exec": {"command": health}, "timeoutSeconds": 30}
        attempts = math.ceil((_LOADING_SECONDS + pulling_seconds + resources.files / _SLOWEST_LOAD) / _PROBE_SECONDS)
        variables = [from_secret(SECRET_VARIABLE, cluster.secret, "secret")] if cluster.secret else []
        if resources.gpus:  # Kernels are compiled into the home folder, which pods on a shared volume would race for.
            variables.append({"name": "HOME", "value": _SCRATCH})
        return server | {
            "env": variables,
            "ports": [{"name": name, "containerPort": port} for name, port in self.ports.items()],
            "startupProbe": probe | {"periodSeconds": _PROBE_SECONDS, "failureThreshold": attempts},
            "readinessProbe": probe | {"periodSeconds": _PROBE_SECONDS, "failureThreshold": 2},
            "livenessProbe": probe | {"periodSeconds": 30, "failureThreshold": 4},
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_SECONDS)]}}},
        }

    def user_volumes(self) -> list[Object]:
        claims = ({"claimName": claim, "readOnly": True} for claim in self.cluster.mounts)
        return [{"name": f"models-{n}", "persistentVolumeClaim": claim} for n, claim in enumerate(claims)]

    def user_mounts(self) -> list[Object]:
        folders = self.cluster.mounts.values()
        return [{"name": f"models-{n}", "mountPath": folder, "readOnly": True} for n, folder in enumerate(folders)]


def from_secret(variable: str, secret: str, key: str, optional: bool = False) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": optional}}}


def _through_entrypoint(entrypoint: str) -> list[str]:
    """A pod's command replaces the image's entrypoint, so this runs it, with its banner sent to stderr.

    It does what scripts/with-cuda does, but is spelled out because the image may not have that script.
    """
    script = f"""\
test -x {entrypoint} || exec "$@"
unset AIP_MODE
exec {entrypoint} sh -c 'exec "$@" >&9 9>&-' sh "$@" 9>&1 >&2
"""
    return ["sh", "-c", script, "with-cuda"]


def _literal(text: str) -> str:
    """In a container's command, Kubernetes replaces $(NAME) with a variable, even a secret one, and $$ with $."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _toleration(text: str) -> Object:
    taint, _, effect = text.partition(":")
    key, equals, value = taint.partition("=")
    match = {"operator": "Equal", "value": value} if equals else {"operator": "Exists"}
    return {"key": key, **match, **({"effect": effect} if effect else {})}
