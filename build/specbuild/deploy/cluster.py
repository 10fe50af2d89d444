"""What a deployment needs to know about its cluster, and sizes as Kubernetes writes them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

NAME_LENGTH = 46  # The Job's name has 17 characters more, and becomes a label, which has at most 63.
USUAL_CPUS = 4  # for a pod that needs no more
MIB, GIB = 2**20, 2**30

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)(k|Ki|[MGT]i?)", re.ASCII)


@dataclass(frozen=True)
class Cluster:
    """What a deployment needs to know beside the recipe or the repository."""

    name: str | None = None  # of the objects; by default it is made from the model's
    image: str | None = None
    namespace: str | None = None
    replicas: int = 2
    max_replicas: int = 8
    cpus: int | None = None  # If it is given, it takes the place of the estimates.
    memory: str | None = None  # The same.
    storage: str = "200Gi"  # the shared volume for a recipe, or each pod's own disk for a pushed repository
    storage_class: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, str] = field(default_factory=dict)  # an existing claim -> its folder
    secret: str | None = None
    tls_secret: str | None = None
    mutual_tls: bool = False
    allow_anonymous: bool = False
    network_policy: bool = True
    hub_secret: str = "huggingface"
    openai: bool = False
    drain_timeout: float = 30
    store_secret: str | None = None  # Its keys become the variables of pods that pull a repository.
    service_account: str | None = None
    image_pull_secrets: Sequence[str] = ()
    tolerations: Sequence[str] = ()  # each as KEY[=VALUE][:EFFECT]
    pod_labels: Mapping[str, str] = field(default_factory=dict)
    pod_monitor: bool = False
    pod_monitor_labels: Mapping[str, str] = field(default_factory=dict)


def bytes_in(size: str) -> float | None:
    """The bytes in a size such as 200Gi, or None if it is no size. Kubernetes knows `k` and `Ki`, but not `K`."""
    if not (match := _SIZE.fullmatch(size)):
        return None
    base = 1024 if size.endswith("i") else 1000
    return float(float(match[1]) * base ** ("KMGT".index(match[2][0].upper()) + 1))


def in_gib(size: float) -> str:
    return f"{math.ceil(size / GIB)}Gi"
