"""`specserve deploy` for vLLM on several nodes, against what LeaderWorkerSet's CRD and controller do."""

import os
import socket
import subprocess

import jsonschema
import kubernetes_validate
import pytest

from specbuild.store.transfer import push
from support.commands import build_repository, cli, write_recipe
from support.full_size_configs import write_full_size
from support.manifests import by_kind, expanded, pod_of

SPREAD = {"tensor_parallel": 2, "pipeline_parallel": 2, "nodes": 2}
OPTIONS = ("--secret", "s", "--tls-secret", "t", "--openai", "--namespace", "llm")


def only(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


# The fields of leaderworkerset.x-k8s.io/v1 that all releases from 0.6 to 0.9 have.
COUNT = {"type": "integer", "minimum": 0}
SPEC = only(
    "leaderWorkerTemplate",
    replicas=COUNT,
    startupPolicy={"enum": ["LeaderCreated", "LeaderReady"]},
    networkConfig=only("subdomainPolicy", subdomainPolicy={"enum": ["Shared", "UniquePerReplica"]}),
    rolloutStrategy=only(
        "type", type={"enum": ["RollingUpdate"]}, rollingUpdateConfiguration=only(maxSurge=COUNT, maxUnavailable=COUNT)
    ),
    leaderWorkerTemplate=only(
        "workerTemplate",
        size={"type": "integer", "minimum": 1},
        restartPolicy={"enum": ["Default", "RecreateGroupOnPodRestart", "None"]},
        leaderTemplate={},
        workerTemplate={},
    ),
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, tiny_target):
    return build_repository(tmp_path_factory.mktemp("groups"), {"model": str(tiny_target), **SPREAD}, backend="vllm")


@pytest.fixture(scope="module", params=["recipe", "url"])
def objects(request, repository, tiny_target):
    source, folder = repository.with_name("recipe.yaml"), tiny_target.parent
    if request.param == "url":
        source, folder = push(repository, f"file://{repository.parent}/pushed").reference, repository.parent
    return by_kind(cli("deploy", source, "--mount", f"models={folder}", *OPTIONS).stdout)


def templates(objects):
    group = objects["LeaderWorkerSet", False]["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    named = all(
        each["operator"] == "In" and labels[each["key"]] in each["values"]
        for each in selector.get("matchExpressions", ())
    )
    return named and selector["matchLabels"].items() <= labels.items()


def test_the_objects_fit_their_schemas(objects):
    groups = objects["LeaderWorkerSet", False]
    assert groups["apiVersion"] == "leaderworkerset.x-k8s.io/v1"
    assert ("Deployment", False) not in objects
    jsonschema.validate(groups["spec"], SPEC)
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}, "template": each}
        for each in templates(objects)
    ]
    for each in [*pods, *(each for each in objects.values() if each is not groups)]:
        kubernetes_validate.validate(each, "1.32", strict=True)
    for pod in (each["spec"] for each in templates(objects)):
        containers = pod["containers"] + pod.get("initContainers", [])
        mounted = {mount["name"] for container in containers for mount in container["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"]}
        assert (containers[0]["image"], containers[0]["resources"]["limits"]) == (
            "specserve:vllm",
            {"nvidia.com/gpu": 2},
        )


def test_a_group_starts_and_restarts_as_one(objects):
    spec = objects["LeaderWorkerSet", False]["spec"]
    group = spec["leaderWorkerTemplate"]
    assert (group["size"], group["restartPolicy"]) == (2, "RecreateGroupOnPodRestart")
    assert spec["startupPolicy"] == "LeaderCreated"  # With LeaderReady, the leader and its workers wait for each other.
    assert any(spec["rolloutStrategy"]["rollingUpdateConfiguration"].values())  # The webhook refuses two zeros.


def test_every_node_gets_the_repository_and_serve_takes_its_place_from_the_controller(objects, repository, monkeypatch):
    leader, worker = (each["spec"] for each in templates(objects))
    assert leader.get("initContainers") == worker.get("initContainers")
    commands = [pod["containers"][0]["command"] for pod in (leader, worker)]
    assert commands[0][:3] == commands[1][:3]
    monkeypatch.setenv("SPECSERVE_SECRET", "s")
    described = []
    for index, command in enumerate(commands):
        variables = {"LWS_LEADER_ADDRESS": "tiny-lws-0.tiny-lws.llm", "LWS_WORKER_INDEX": str(index)}
        flags = [expanded(flag, variables) for flag in command[3:] if not flag.startswith("--tls")]
        described.append(cli("serve", repository, "--dry-run", *flags).stdout)
    assert all(words in described[0] for words in ("tritonserver", "tiny-lws-0.tiny-lws.llm"))
    assert "as node 1, with the leader at tiny-lws-0.tiny-lws.llm" in described[1]
    assert "secret" not in str(worker["containers"]).lower() + str(worker["volumes"]).lower()
    assert not [key for key in worker["containers"][0] if key.endswith("Probe")]


def test_clients_and_the_autoscaler_see_only_leaders_and_the_budget_counts_every_pod(objects):
    groups, pods = objects["LeaderWorkerSet", False], templates(objects)
    for service in (objects["Service", False], objects["Service", True]):
        assert [selects({"matchLabels": service["spec"]["selector"]}, pod) for pod in pods] == [True, False]
        assert service["metadata"]["name"] != groups["metadata"]["name"]  # The controller makes a Service of that name.
    assert objects["HorizontalPodAutoscaler", False]["spec"]["scaleTargetRef"] == {
        "apiVersion": groups["apiVersion"],
        "kind": "LeaderWorkerSet",
        "name": groups["metadata"]["name"],
    }
    assert all(selects(objects["PodDisruptionBudget", False]["spec"]["selector"], pod) for pod in pods)
    assert ["annotations" in pod["metadata"] for pod in pods] == [True, False]  # Only a leader has metrics.


def test_only_its_own_nodes_reach_the_ports_between_them(objects, tmp_path):
    policy, pods = objects["NetworkPolicy", False]["spec"], templates(objects)
    assert all(selects(policy["podSelector"], pod) for pod in pods)
    public, private = policy["ingress"]
    assert [each["port"] for each in public["ports"]] == [8001, 8002, 8080]
    ((kind, peers),) = (item for each in private["from"] for item in each.items())
    assert (kind, list(private)) == ("podSelector", ["from"])  # any port, from this namespace alone
    assert all(selects(peers, pod) for pod in pods)

    recipe = write_recipe(tmp_path, {"model": "org/big", **SPREAD}, backend="vllm", name="other")
    done = cli("deploy", recipe, "--no-plan", "--secret", "s", "--no-network-policy")
    others = by_kind(done.stdout)
    assert not any(selects(peers, pod) for pod in (*templates(others), others["Job", False]["spec"]["template"]))
    assert "The ports between a group's pods take no secret" in done.stderr


def test_a_worker_that_is_told_to_stop_outlasts_its_leader(tmp_path):
    recipe = write_recipe(tmp_path, {"model": "org/big", **SPREAD}, backend="vllm")
    _, worker = templates(by_kind(cli("deploy", recipe, "--no-plan", "--secret", "s").stdout))
    hook = worker["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    with socket.create_server(("127.0.0.1", 0)) as metrics:
        metrics.settimeout(20)
        command = [part.replace("8002", str(metrics.getsockname()[1])) for part in hook]
        waiting = subprocess.Popen(command, env={**os.environ, "LWS_LEADER_ADDRESS": "127.0.0.1"})
        metrics.accept()[0].close()
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.3)
    assert waiting.wait(20) == 0


def test_every_name_leaves_room_for_the_controllers_own(tmp_path):
    def deploy(model, *options, status=0):
        recipe = write_recipe(tmp_path, {"model": "org/big", **SPREAD}, backend="vllm", name=model)
        return cli("deploy", recipe, "--no-plan", "--secret", "s", *options, status=status)

    def name(model, kind):
        return by_kind(deploy(model).stdout)[kind, False]["metadata"]["name"]

    assert len(name("x" * 64, "LeaderWorkerSet") + "-8") + len("-0123456789") == 63
    assert "a --name of at most 45 characters" in deploy("x" * 64, "--max-replicas", 10, status=2).stderr
    assert name("a", "LeaderWorkerSet") != name("a-lws", "Service")


def test_one_node_is_a_deployment_with_room_for_vllms_queues_caches_and_start(tmp_path):
    stored = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    target = {"model": str(write_full_size(tmp_path / "model", "glm-5", **stored)), "tensor_parallel": 8}
    recipe = write_recipe(tmp_path, target, backend="vllm", gpu="H200")
    objects = by_kind(cli("deploy", recipe, "--secret", "s", "--mount", f"models={tmp_path}").stdout)
    (server,), volumes = pod_of(objects)["containers"], {each["name"]: each for each in pod_of(objects)["volumes"]}
    mounts = {each["mountPath"]: volumes[each["name"]] for each in server["volumeMounts"]}
    # vLLM has a queue of ten chunks of 16 MiB to its workers, and one of ten chunks of 24 MiB from each.
    assert int(mounts["/dev/shm"]["emptyDir"]["sizeLimit"].removesuffix("Mi")) > 160 + 8 * 240 + 512
    (home,) = (each["value"] for each in server["env"] if each["name"] == "HOME")
    assert mounts[home]["emptyDir"] == mounts["/tmp"]["emptyDir"] == {}
    assert server["startupProbe"]["failureThreshold"] * server["startupProbe"]["periodSeconds"] > 3 * 3600
    assert "nvidia.com/gpu" not in pod_of(objects, "Job")["containers"][0]["resources"]["limits"]
