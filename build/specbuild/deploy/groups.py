"""Serves a target that takes several nodes. Each replica is a group of pods in a LeaderWorkerSet, of 0.6 or later."""

import copy

from ..errors import RecipeError
from .pods import PORTS, Object, Pods

API_VERSION, KIND = "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"
# Its controller makes a Service of the same name that lists every pod, ready or not. Ours must have another.
SUFFIX = "-lws"
_STATEFUL_SET_LENGTH = 52  # A StatefulSet's name goes into a label of at most 63 characters, with a hash of 11.

_LEADER = "$(LWS_LEADER_ADDRESS)"
# A worker that stopped first would break the requests that its leader is finishing. Triton's metrics port is open from
# when the model is loaded until it has drained. A hook's command is not expanded, so this reads the variable itself.
_OUTLAST_LEADER = f"""\
while timeout 5 bash -c ': < "/dev/tcp/$LWS_LEADER_ADDRESS/{PORTS["metrics"]}"' 2> /dev/null; do sleep 1; done
"""


def group_spec(pods: Pods, server_pod: Object, rolling_update: Object) -> Object:
    """The spec of the LeaderWorkerSet. `server_pod` is the template that would serve on one node."""
    _check_name(pods)
    leader = _with_rank(server_pod)
    return {
        "startupPolicy": "LeaderCreated",  # The leader is never ready before its workers have joined.
        "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": rolling_update},
        "leaderWorkerTemplate": {
            "size": pods.nodes,
            "restartPolicy": "RecreateGroupOnPodRestart",  # A node cannot rejoin an engine that is running.
            "leaderTemplate": leader,
            "workerTemplate": _worker(pods, leader),
        },
    }


def _with_rank(pod: Object) -> Object:
    pod = copy.deepcopy(pod)
    (server,) = pod["spec"]["containers"]
    server.get("args", server["command"]).extend([f"--leader={_LEADER}", "--node-rank=$(LWS_WORKER_INDEX)"])
    return pod


def _worker(pods: Pods, leader: Object) -> Object:
    """It gets the repository as the leader does. It has no clients, so it has none of their ports, probes or keys."""
    spec = copy.deepcopy(leader["spec"])
    (server,) = spec["containers"]
    command = server.get("args", server["command"])
    command[3:-2] = []  # This leaves `specserve serve SOURCE`, and its place in the group.
    for key in ("ports", "startupProbe", "readinessProbe", "livenessProbe"):
        del server[key]
    server["env"] = [variable for variable in server["env"] if "valueFrom" not in variable]
    server["lifecycle"] = {"preStop": {"exec": {"command": ["sh", "-c", _OUTLAST_LEADER]}}}
    for holder, key in ((spec, "volumes"), (server, "volumeMounts")):
        holder[key] = [volume for volume in holder[key] if volume["name"] != "tls"]
    return {"metadata": {"labels": leader["metadata"]["labels"] | pods.labels("worker")}, "spec": spec}


def _check_name(pods: Pods) -> None:
    last = f"{pods.name}{SUFFIX}-{pods.cluster.max_replicas}"  # A rollout may add one group to the most.
    if (excess := len(last) - _STATEFUL_SET_LENGTH) > 0:
        raise RecipeError(
            f"The name {pods.name} is too long for a LeaderWorkerSet of up to {pods.cluster.max_replicas} replicas, "
            f"whose pods would never start. Pass a --name of at most {len(pods.name) - excess} characters."
        )
