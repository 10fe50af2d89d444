"""`specserve deploy`, against Kubernetes' own schemas."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from specbuild.recipe import load_recipe
from specserve.cli.root import main
from specserve.runtime.triton.metrics import FAMILIES
from support.certificates import issue
from support.commands import cli, write_recipe
from support.manifests import by_kind, moved, pod_of

EVERYTHING = (
    "--openai --secret s --tls-secret t --mutual-tls --namespace n --memory 64Gi --storage-class c "
    "--node-selector a/b=1e3 --mount m=/models --service-account sa --image-pull-secret pull "
    "--toleration a=1:NoExecute --pod-label x/y=true"
)


def deploy(recipe, *options):
    return by_kind(cli("deploy", recipe, "--no-plan", "--allow-anonymous", *options).stdout)


@pytest.mark.parametrize(("backend", "options"), [("tensorrt", EVERYTHING), ("cpu", "--replicas 1")])
def test_the_manifests_are_valid_and_their_commands_are_ours(tmp_path, backend, options):
    objects = deploy(
        write_recipe(
            tmp_path,
            "/models/big" if "--mount" in options else "org/big",
            "org/small",
            backend=backend,
            name="1_My.Model",
        ),
        *options.split(),
    )
    kinds = "ConfigMap PersistentVolumeClaim Job Deployment Service PodDisruptionBudget HorizontalPodAutoscaler"
    assert {kind for kind, _ in objects} == {*kinds.split(), "NetworkPolicy"}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**objects["Service", False], "spec": {"clusterIp": "None"}}, "1.32", strict=True)
    for pod in (pod_of(objects), pod_of(objects, "Job")):
        mounted = {
            mount["name"] for c in pod["containers"] + pod.get("initContainers", []) for mount in c["volumeMounts"]
        }
        assert mounted == {volume["name"] for volume in pod["volumes"]}
    (server,) = pod_of(objects)["containers"]
    for _, name, *arguments in (
        server.get("args", server["command"]),
        *(server[f"{kind}Probe"]["exec"]["command"] for kind in ("startup", "readiness", "liveness")),
    ):
        known = {flag for option in main.get_command(None, name).params for flag in option.opts}
        assert {argument.partition("=")[0] for argument in arguments if argument.startswith("--")} <= known
    assert (
        objects["HorizontalPodAutoscaler", False]["spec"]["metrics"][0]["pods"]["metric"]["name"]
        == "specserve_queue_depth"
    )
    assert "queue_depth" in FAMILIES


@pytest.mark.parametrize("options", ["", "--openai", "--tls-secret t"])
def test_pods_that_anyone_could_use_are_refused_before_the_hub_is_asked(tmp_path, monkeypatch, options):
    monkeypatch.setattr("specbuild.deploy.resolution.resolve", lambda *_: pytest.fail("The hub was asked."))
    monkeypatch.setenv("SPECSERVE_ALLOW_ANONYMOUS", "1")  # It is about this machine, and not the cluster.
    refusal = cli("deploy", write_recipe(tmp_path, "org/big"), *options.split(), status=2)
    assert "--allow-anonymous" in refusal.stderr
    assert not refusal.stdout


@pytest.mark.parametrize(
    ("options", "http"),
    [
        ("--allow-anonymous", True),
        ("--secret s", False),
        ("--secret s --tls-secret t", True),
        ("--tls-secret t --mutual-tls", True),
    ],
)
def test_serve_accepts_the_pods_command_and_opens_the_port_that_probes_call(
    tmp_path, tiny_repository, monkeypatch, options, http
):
    printed = cli("deploy", write_recipe(tmp_path, "org/big"), "--no-plan", *options.split()).stdout
    (server,) = pod_of(by_kind(printed))["containers"]
    issue(tmp_path, "tls", issue(tmp_path, "ca"))
    for variable in server["env"]:
        monkeypatch.setenv(variable["name"], "from-the-secret")
    flags = [flag.replace("=/tls/", f"={tmp_path}/") for flag in server["command"][3:]]
    command = cli("serve", tiny_repository, "--dry-run", *flags).stdout
    assert ("--allow-anonymous" in flags) == (options == "--allow-anonymous")
    assert ("--http-address=127.0.0.1 --http-port=8000" in command, "--allow-http=false" in command) == (http, not http)
    assert ("--url=http://127.0.0.1:8000" in server["livenessProbe"]["exec"]["command"]) == ("--tls-secret" in options)


@pytest.mark.parametrize(("options", "ports"), [([], [8001, 8002]), (["--openai"], [8001, 8002, 8080])])
def test_a_network_policy_closes_every_other_port_of_every_pod(tmp_path, options, ports):
    recipe = write_recipe(tmp_path, "org/big", backend="tensorrt")
    objects = deploy(recipe, *options)
    policy = objects["NetworkPolicy", False]["spec"]
    assert policy["policyTypes"] == ["Ingress"]
    assert policy["ingress"] == [{"ports": [{"protocol": "TCP", "port": port} for port in ports]}]
    others = deploy(write_recipe(tmp_path / "other", "org/big", name="other"))
    for kind in ("Job", "Deployment"):
        ours, theirs = (each[kind, False]["spec"]["template"]["metadata"]["labels"] for each in (objects, others))
        assert policy["podSelector"]["matchLabels"].items() <= ours.items()
        assert not policy["podSelector"]["matchLabels"].items() <= theirs.items()
    assert ("NetworkPolicy", False) not in deploy(recipe, "--no-network-policy")


def test_no_two_models_share_an_object_and_short_valid_names_are_kept(tmp_path):
    def names(model, *options):
        objects = deploy(write_recipe(tmp_path, "org/big", name=model), "--openai", *options)
        return [(kind, each["metadata"]["name"]) for (kind, _), each in objects.items()]

    long = "meta-llama-3-1-70b-instruct-tuned-for-support"
    models = [f"{long}-en", f"{long}-de", "a-b", "a.b", "a_b", "a--b", "A-b", "a-b-openai", "x" * 32, "x" * 33]
    found = [each for model in models for each in names(model)]
    assert len(set(found)) == len(found)
    assert all(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name) for _, name in found)
    assert {("Service", "specserve-a-b"), ("Service", f"specserve-{'x' * 32}")} <= set(found)
    assert ("Service", "specserve-llama-3-1-8b") in names("llama-3.1-8b")
    given = names("a.b", "--name", "n" * 46)
    assert ("Deployment", "n" * 46) in given
    assert max(len(name) for _, name in given) == 63


def test_gpus_shared_memory_and_the_grace_period_follow_the_recipe(tmp_path):
    def settings(batch, ranks, drain):
        target = {"model": "org/big", "tensor_parallel": ranks}
        recipe = write_recipe(tmp_path, target, "org/small", backend="tensorrt", limits={"max_batch_size": batch})
        pod = pod_of(deploy(recipe, "--drain-timeout", drain))
        (shm,) = (volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == "shm")
        return (
            pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"],
            shm["medium"],
            shm["sizeLimit"],
            pod["terminationGracePeriodSeconds"],
        )

    assert settings(8, 1, 30) == (1, "Memory", "512Mi", 80)
    assert settings(64, 4, 120) == (4, "Memory", "4352Mi", 170)


def test_the_pods_read_the_same_recipe_and_another_recipe_gets_another_repository(tmp_path):
    (tmp_path / "texts.txt").write_text("A text: with # signs\n")
    target = {"model": "org/big", "revision": "0123456", "quantization": "fp8", "calibration": "texts.txt"}
    recipe = write_recipe(tmp_path, target, backend="tensorrt")
    objects, original = deploy(recipe), load_recipe(recipe)
    (tmp_path / "pod").mkdir()
    for name, text in objects["ConfigMap", False]["data"].items():
        (tmp_path / "pod" / name).write_text(text)
    read = load_recipe(tmp_path / "pod/recipe.yaml").target
    assert Path(read.calibration).read_text() == "A text: with # signs\n"
    assert read.model_dump(exclude={"calibration"}) == original.target.model_dump(exclude={"calibration"})
    assert deploy(recipe) == objects
    other = deploy(write_recipe(tmp_path, target | {"revision": "main"}, backend="tensorrt"))
    assert pod_of(other)["containers"][0]["args"] != pod_of(objects)["containers"][0]["args"]


def test_a_job_and_a_pod_that_race_build_once(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target)
    assert "--mount CLAIM=FOLDER" in cli("deploy", recipe, status=2).stderr
    objects = deploy(recipe, "--mount", f"models={tiny_target.parent}")
    commands = [pod_of(objects, "Job")["containers"][0]["command"], pod_of(objects)["initContainers"][0]["command"]]
    here = [
        [part.replace("/data/", f"{tmp_path}/").replace("/recipe/recipe.yaml", shlex.quote(str(recipe))) for part in c]
        for c in commands
    ]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in here]
    assert sorted(bool(racer.communicate(timeout=120)[0]) for racer in racers) == [False, True]
    assert [racer.returncode for racer in racers] == [0, 0]


def test_every_pod_gets_the_account_the_pull_secrets_and_the_placement(tmp_path):
    options = (
        "--service-account llm --image-pull-secret a --image-pull-secret b --node-selector pool=gpu "
        "--toleration dedicated=llm:NoExecute --toleration spot --pod-label team=x "
        "--pod-label app.kubernetes.io/name=other"
    )
    objects = deploy(write_recipe(tmp_path, "org/big", backend="tensorrt"), *options.split())
    for kind in ("Job", "Deployment"):
        pod, labels = pod_of(objects, kind), objects[kind, False]["spec"]["template"]["metadata"]["labels"]
        assert (pod["serviceAccountName"], pod["nodeSelector"]) == ("llm", {"pool": "gpu"})
        assert pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
        assert pod["tolerations"] == [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"},
            {"key": "dedicated", "operator": "Equal", "value": "llm", "effect": "NoExecute"},
            {"key": "spot", "operator": "Exists"},
        ]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("x", "specserve")


def test_a_pod_monitor_scrapes_the_servers_in_place_of_the_annotations(tmp_path):
    recipe = write_recipe(tmp_path, "org/big")
    plain, objects = deploy(recipe), deploy(recipe, "--pod-monitor", "--pod-monitor-label", "release=prom")
    assert ("PodMonitor", False) not in plain
    assert plain["Deployment", False]["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"] == "8002"
    monitor = objects["PodMonitor", False]
    server, job = (objects[kind, False]["spec"]["template"]["metadata"] for kind in ("Deployment", "Job"))
    selected = monitor["spec"]["selector"]["matchLabels"].items()
    assert (selected <= server["labels"].items(), selected <= job["labels"].items()) == (True, False)
    ports = {port["name"]: port["containerPort"] for port in pod_of(objects)["containers"][0]["ports"]}
    assert [ports[endpoint["port"]] for endpoint in monitor["spec"]["podMetricsEndpoints"]] == [8002]
    assert server["labels"][monitor["spec"]["jobLabel"]] == "specserve"
    assert monitor["metadata"]["labels"]["release"] == "prom"
    assert "annotations" not in server


@pytest.mark.parametrize(
    ("backend", "replicas", "surge", "unavailable"), [("tensorrt", 2, 0, 1), ("tensorrt", 1, 1, 0), ("cpu", 2, 1, 0)]
)
def test_a_rollout_keeps_a_pod_that_clients_can_find(tmp_path, backend, replicas, surge, unavailable):
    objects = deploy(write_recipe(tmp_path, "org/big", backend=backend), "--replicas", replicas, "--drain-timeout", 90)
    spec, pod = objects["Deployment", False]["spec"], pod_of(objects)
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": unavailable}
    unlisting = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    dns_cache, lookup_interval, exit_seconds = 30, 60, 10
    assert unlisting > dns_cache
    assert spec["minReadySeconds"] + unlisting > dns_cache + lookup_interval
    assert pod["terminationGracePeriodSeconds"] > unlisting + 90 + exit_seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--storage 200K", "Kubernetes has no unit K"),
        ("--memory 200K", "Kubernetes has no unit K"),
        ("--storage 0Gi", "not a size above zero"),
        ("--storage 200GB", "such as 200Gi"),
        ("--toleration a:Never", "The effects are NoSchedule"),
        ("--store-secret s", "is for a pushed repository"),
        ("--pod-monitor-label a=b", "needs --pod-monitor"),
        ("--name 1st", "with a letter first"),
    ],
)
def test_what_kubernetes_would_refuse_or_ignore_is_refused_first(tmp_path, options, message):
    refusal = cli("deploy", write_recipe(tmp_path, "org/big"), "--no-plan", *options.split(), status=2)
    assert message in refusal.stderr
    assert not refusal.stdout


def with_calibration(folder, text):
    (folder / "texts.txt").write_text(text, encoding="utf-8")
    target = {"model": "org/big", "quantization": "fp8", "calibration": "texts.txt"}
    return write_recipe(folder, target, backend="tensorrt")


def annotation_bytes(config_map):
    """Of the copy that `kubectl apply` keeps, which Go's JSON writes."""
    text = json.dumps(config_map, ensure_ascii=False)
    return len(text.translate({ord(c): f"\\u{ord(c):04x}" for c in "<>&\u2028\u2029"}).encode())


@pytest.mark.parametrize(("letters", "size"), [("abc d\n", 270_000), ('<é>&"\n ', 120_000), ("abcdefg \n", 899_000)])
def test_a_large_calibration_file_fits_kubectl_apply_and_reaches_the_build_whole(tmp_path, letters, size):
    text = "".join(random.Random(0).choices(letters, k=size))
    printed = cli("deploy", with_calibration(tmp_path, text), "--no-plan", "--secret", "s").stdout
    objects = list(yaml.load_all(printed, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    maps = {each["metadata"]["name"]: each for each in objects if each["kind"] == "ConfigMap"}
    assert max(map(annotation_bytes, maps.values())) < 256 * 1024
    pod = next(each for each in objects if each["kind"] == "Job")["spec"]["template"]["spec"]
    for folder in ("recipe-parts", "recipe", "data", "bin"):
        (tmp_path / folder).mkdir()
    (sources,) = (volume["projected"]["sources"] for volume in pod["volumes"] if "projected" in volume)
    for name, part in (item for source in sources for item in maps[source["configMap"]["name"]]["data"].items()):
        (tmp_path / "recipe-parts" / name).write_text(part, encoding="utf-8")
    (tmp_path / "bin/specserve").symlink_to("/bin/true")
    for _ in range(2):  # A container that is restarted finds its earlier files.
        environment = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
        subprocess.run(moved(pod["containers"][0], tmp_path), env=environment, check=True)
    assert Path(load_recipe(tmp_path / "recipe/recipe.yaml").target.calibration).read_text("utf-8") == text


def test_a_calibration_file_that_is_too_large_is_refused_with_the_limit(tmp_path):
    refusal = cli("deploy", with_calibration(tmp_path, "text\n" * 200_000), "--no-plan", status=2)
    assert "at most 900000 bytes of texts. Put it on a volume" in refusal.stderr
    assert not refusal.stdout


def test_a_volume_that_ignores_fs_group_is_named_as_the_cause(tmp_path):
    objects = deploy(write_recipe(tmp_path, "org/big"))
    as_pod = {"user": 1000, "group": 1000, "extra_groups": []} if os.getuid() == 0 else {}
    with tempfile.TemporaryDirectory() as root:  # Another user cannot enter pytest's folders.
        Path(root).chmod(0o755)
        Path(root, "data").mkdir(mode=0o755 if as_pod else 0o555)
        for container in (pod_of(objects, "Job")["containers"][0], pod_of(objects)["initContainers"][0]):
            done = subprocess.run(moved(container, root), capture_output=True, text=True, cwd=root, **as_pod)
            assert done.returncode == 1
            assert f"cannot write to the shared volume at {root}/data, which has owner {os.getuid()}," in done.stderr
            assert "ignores the pod's fsGroup" in done.stderr


@pytest.mark.parametrize(
    ("backend", "ranks", "options", "cores"),
    [
        ("tensorrt", 1, [], 9),  # two ranks, four spinning threads, two instances and Triton
        ("tensorrt", 4, ["--openai"], 13),
        ("tensorrt", 4, ["--cpus", 4], 4),
        ("llmapi", 1, [], 4),
        ("llmapi", 8, [], 10),
    ],
)
def test_a_server_asks_for_the_cores_that_it_keeps_busy(tmp_path, backend, ranks, options, cores):
    target, limits = {"model": "org/big", "tensor_parallel": ranks}, {"max_batch_size": 16}
    recipe = write_recipe(tmp_path, target, "org/small", backend=backend, limits=limits)
    result = cli("deploy", recipe, "--no-plan", "--allow-anonymous", *options)
    assert pod_of(by_kind(result.stdout))["containers"][0]["resources"]["requests"]["cpu"] == cores
    assert ("--cpus is 4, but a server keeps 12 cores busy" in result.stderr) == ("--cpus" in options)
