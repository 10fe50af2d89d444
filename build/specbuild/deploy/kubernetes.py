"""Kubernetes manifests that build a recipe once and serve it from several pods."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from specserve.access import SECRET_VARIABLE
from specserve.launch.conditions import NVIDIA_ENTRYPOINT
from specserve.runtime.backends import BACKENDS
from specserve.textfile import read_text

from ..errors import RecipeError
from ..recipe import Recipe

Object = dict[str, Any]

IMAGES = {name: backend.image for name, backend in BACKENDS.items()}

_PORTS = {"grpc": 8001, "http": 8000, "metrics": 8002, "openai": 8080}
_UNLISTING_SECONDS, _EXIT_SECONDS = 5, 15  # before the drain, and after it
_SHM_MIB_EACH, _SHM_MIB_NCCL = 256, 1024
_CONFIG_MAP_BYTES = 900_000
# Server pods that waited for the Job would hold the GPUs that it needs. So whichever pod starts first builds.
_BUILD_ONCE = 'test -f "$0/manifest.json" || exec specserve build /recipe/recipe.yaml --out "$0"'
# A pod's command replaces the image's entrypoint, so NVIDIA's is run here. This does what scripts/with-cuda does,
# but is spelled out because the image may not have that script.
_WITH_CUDA = f"""\
test -x {NVIDIA_ENTRYPOINT} || exec "$@"
unset AIP_MODE
exec {NVIDIA_ENTRYPOINT} sh -c 'exec "$@" >&9 9>&-' sh "$@" 9>&1 >&2
"""


@dataclass(frozen=True)
class Cluster:
    """What a deployment needs to know beside the recipe."""

    image: str | None = None
    namespace: str | None = None
    replicas: int = 2
    max_replicas: int = 8
    cpus: int = 4
    memory: str | None = None
    storage: str = "200Gi"
    storage_class: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, str] = field(default_factory=dict)  # an existing claim -> its folder
    secret: str | None = None
    tls_secret: str | None = None
    mutual_tls: bool = False
    hub_secret: str = "huggingface"
    openai: bool = False
    drain_timeout: float = 30


def to_yaml(objects: list[Object]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
            # Kubernetes reads more words as numbers and booleans than PyYAML does, such as 1e3 and y.
            risky = tag.endswith(":str") and re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", value)
            return super().represent_scalar(tag, value, "|" if "\n" in value else '"' if risky else style)

    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=120)


class Manifests:
    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        self._recipe, self._cluster, self._backend = recipe, cluster, BACKENDS[recipe.backend]
        self._name = "specserve-" + re.sub(r"[^a-z0-9]+", "-", recipe.model_name.lower())[:32].strip("-")
        self._image = cluster.image or IMAGES[recipe.backend]
        self._files = _recipe_files(recipe, cluster)
        # Another recipe or image gets another repository, so that running pods keep theirs.
        self._version = _digest(self._files, self._image, cluster.node_selector)
        self._repository = f"/data/repository-{self._version}"

    def objects(self) -> list[Object]:
        cluster, selector = self._cluster, {"matchLabels": self._labels("server")}
        claim: Object = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": cluster.storage}}}
        claim |= {"storageClassName": cluster.storage_class} if cluster.storage_class else {}
        job = {"backoffLimit": 1, "template": self._build_pod()}
        # A surge pod would wait for a spare GPU, so it is used only where a single replica must stay up.
        rolling = {"maxSurge": 0, "maxUnavailable": 1} if cluster.replicas > 1 else {"maxSurge": 1, "maxUnavailable": 0}
        deployment: Object = {
            "selector": selector,
            "strategy": {"rollingUpdate": rolling},
            "template": self._server_pod(),
        }
        deployment["progressDeadlineSeconds"] = 4 * 3600  # the first pod may have to wait for a build
        return [
            self._object("v1", "ConfigMap", f"-{self._version}", immutable=True, data=self._files),
            self._object("v1", "PersistentVolumeClaim", spec=claim),
            self._object("batch/v1", "Job", f"-build-{_digest(job)}", spec=job),  # a Job cannot be changed
            self._object("apps/v1", "Deployment", spec=deployment),
            # gRPC keeps one connection, so a cluster IP would pin each client to one pod.
            self._object("v1", "Service", spec={"clusterIP": "None", **self._service("grpc", "metrics")}),
            *([self._object("v1", "Service", "-openai", spec=self._service("openai"))] if cluster.openai else []),
            self._object("policy/v1", "PodDisruptionBudget", spec={"maxUnavailable": 1, "selector": selector}),
            self._object("autoscaling/v2", "HorizontalPodAutoscaler", spec=self._autoscaling()),
        ]

    def _object(self, version: str, kind: str, suffix: str = "", **body: Any) -> Object:
        metadata = {"name": self._name + suffix, "labels": self._labels()}
        namespace = {"namespace": self._cluster.namespace} if self._cluster.namespace else {}
        return {"apiVersion": version, "kind": kind, "metadata": metadata | namespace, **body}

    def _labels(self, component: str | None = None) -> dict[str, str]:
        labels = {"name": "specserve", "instance": self._name, "component": component}
        return {f"app.kubernetes.io/{key}": value for key, value in labels.items() if value}

    def _service(self, *names: str) -> Object:
        ports = [{"name": name, "port": _PORTS[name], "targetPort": name} for name in names]
        return {"selector": self._labels("server"), "ports": ports}

    def _autoscaling(self) -> Object:
        queue = min(self._recipe.limits.max_batch_size, self._recipe.limits.max_queue)
        # With no queue to watch, the running requests are the signal.
        name, level = (
            ("queue_depth", queue / 4) if queue else ("running_requests", self._recipe.limits.max_batch_size * 0.75)
        )
        target = {"type": "AverageValue", "averageValue": f"{round(1000 * level)}m"}
        return {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": self._name},
            "minReplicas": self._cluster.replicas,
            "maxReplicas": self._cluster.max_replicas,
            "metrics": [{"type": "Pods", "pods": {"metric": {"name": f"specserve_{name}"}, "target": target}}],
            # An empty queue does not mean that a replica is spare, and one takes minutes to come back.
            "behavior": {
                "scaleDown": {
                    "stabilizationWindowSeconds": 900,
                    "policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}],
                }
            },
        }

    def _build_pod(self) -> Object:
        return self._pod("build", containers=[self._builder()], restartPolicy="Never")

    def _server_pod(self) -> Object:
        grace = _UNLISTING_SECONDS + math.ceil(self._cluster.drain_timeout) + _EXIT_SECONDS
        pod = self._pod(
            "server", initContainers=[self._builder()], containers=[self._server()], terminationGracePeriodSeconds=grace
        )
        pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": str(_PORTS["metrics"])}
        return pod

    def _pod(self, component: str, **spec: Any) -> Object:
        cluster = self._cluster
        # Each instance, and each engine call that it makes, passes its tensors through /dev/shm.
        shm = _SHM_MIB_EACH * (1 + self._recipe.instances) + _SHM_MIB_NCCL * (self._gpus > 1)
        volumes = [
            {"name": "data", "persistentVolumeClaim": {"claimName": self._name}},
            {"name": "recipe", "configMap": {"name": f"{self._name}-{self._version}"}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shm}Mi"}},
            *(
                {"name": f"models-{n}", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
                for n, claim in enumerate(cluster.mounts)
            ),
            *(
                [{"name": "tls", "secret": {"secretName": cluster.tls_secret}}]
                if cluster.tls_secret and component == "server"
                else []
            ),
        ]
        user = {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "runAsGroup": 1000,
            "fsGroup": 1000,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
        spec |= {"volumes": volumes, "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}}}
        # Service links would add variables whose names start like ours.
        spec |= {"automountServiceAccountToken": False, "enableServiceLinks": False}
        spec |= {"nodeSelector": dict(cluster.node_selector)} if cluster.node_selector else {}
        spec |= (
            {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]}
            if self._gpus
            else {}
        )
        return {"metadata": {"labels": self._labels(component)}, "spec": spec}

    def _builder(self) -> Object:
        builder = self._container("build", gpus=self._gpus if self._backend.builds_on_gpu else 0)
        builder |= self._running(["flock", f"{self._repository}.lock", "sh", "-c", _BUILD_ONCE, self._repository])
        builder["env"] = [_from_secret("HF_TOKEN", self._cluster.hub_secret, "token", optional=True)]
        builder["volumeMounts"] += [
            {"name": "recipe", "mountPath": "/recipe"},
            *(
                {"name": f"models-{n}", "mountPath": path, "readOnly": True}
                for n, path in enumerate(self._cluster.mounts.values())
            ),
        ]
        return builder

    def _server(self) -> Object:
        cluster, server = self._cluster, self._container("server", self._gpus)
        command = [
            "specserve",
            "serve",
            self._repository,
            "--host=0.0.0.0",
            "--http-host=127.0.0.1",
            "--metrics-host=0.0.0.0",
        ]
        command += [
            f"--drain-timeout={cluster.drain_timeout:g}",
            *[f"--openai-port={_PORTS['openai']}"] * cluster.openai,
        ]
        if cluster.tls_secret:
            command += [
                "--tls-cert=/tls/tls.crt",
                "--tls-key=/tls/tls.key",
                *["--tls-client-ca=/tls/ca.crt"] * cluster.mutual_tls,
            ]
            server["volumeMounts"].append({"name": "tls", "mountPath": "/tls", "readOnly": True})
        health = [
            "specserve",
            "health",
            "--timeout=25",
            *[f"--url=http://127.0.0.1:{_PORTS['http']}"] * bool(cluster.tls_secret),
        ]
        probe = {"exec": {"command": health}, "timeoutSeconds": 30}
        return server | {
            **self._running(command),
            "env": [_from_secret(SECRET_VARIABLE, cluster.secret, "secret")] if cluster.secret else [],
            "ports": [
                {"name": name, "containerPort": _PORTS[name]}
                for name in ("grpc", "metrics", *["openai"] * cluster.openai)
            ],
            "startupProbe": probe | {"periodSeconds": 10, "failureThreshold": 360},
            "readinessProbe": probe | {"periodSeconds": 10, "failureThreshold": 2},
            "livenessProbe": probe | {"periodSeconds": 30, "failureThreshold": 4},
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_SECONDS)]}}},
        }

    def _running(self, command: list[str]) -> Object:
        if self._backend.in_nvidia_image:
            return {"command": ["sh", "-c", _WITH_CUDA, "with-cuda"], "args": command}
        return {"command": command}

    def _container(self, name: str, gpus: int) -> Object:
        cluster = self._cluster
        limits: Object = {"nvidia.com/gpu": gpus} if gpus else {"cpu": cluster.cpus}  # the quota sets the threads
        return {
            "name": name,
            "image": self._image,
            "resources": {
                "requests": {"cpu": cluster.cpus} | ({"memory": cluster.memory} if cluster.memory else {}),
                "limits": limits,
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "shm", "mountPath": "/dev/shm"}],
        }

    @property
    def _gpus(self) -> int:
        recipe = self._recipe
        specs = [recipe.target, *[recipe.draft] * self._backend.draft_has_own_gpus]
        used = [max(spec.gpus or [spec.ranks - 1]) + 1 for spec in specs if spec and spec.device != "cpu"]
        return 0 if self._backend.device == "cpu" else max(used, default=0)


def _from_secret(variable: str, secret: str, key: str, optional: bool = False) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": optional}}}


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def _recipe_files(recipe: Recipe, cluster: Cluster) -> dict[str, str]:
    """The recipe as the pods will read it, with the files that it names."""
    data, files = recipe.model_dump(exclude_unset=True), dict[str, str]()
    for role in (role for role in ("target", "draft") if data.get(role)):
        for key in ("model", "calibration"):
            path = Path(data[role].get(key) or "")
            if not path.is_absolute() or any(path.is_relative_to(folder) for folder in cluster.mounts.values()):
                continue
            if key == "model" or path.stat().st_size + sum(map(len, files.values())) > _CONFIG_MAP_BYTES:
                raise RecipeError(
                    f"{role}.{key} is {path}, which pods will not have. Put it on a volume, "
                    "and pass --mount CLAIM=FOLDER."
                )
            data[role][key] = f"{role}-calibration{re.sub(r'[^a-z.]', '', path.suffix.lower())}"
            files[data[role][key]] = read_text(path)
    return {"recipe.yaml": yaml.safe_dump(data, sort_keys=False), **files}
