"""`specserve deploy`, against Kubernetes' own schemas."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from specbuild.recipe import load_recipe
from specserve.cli import main
from specserve.runtime.triton.metrics import FAMILIES
from support.commands import cli, write_recipe

EVERYTHING = (
    "--openai --secret s --tls-secret t --mutual-tls --namespace n --memory 64Gi --storage-class c "
    "--node-selector a/b=1e3 --mount m=/models"
)


def deploy(recipe, *options):
    return {
        (each["kind"], each["metadata"]["name"].endswith("-openai")): each
        for each in yaml.safe_load_all(cli("deploy", recipe, *options).stdout)
    }


def pod_of(objects, kind="Deployment"):
    return objects[kind, False]["spec"]["template"]["spec"]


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
    assert {kind for kind, _ in objects} == set(kinds.split())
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

    assert settings(8, 1, 30) == (1, "Memory", "512Mi", 50)
    assert settings(64, 4, 120) == (4, "Memory", "3328Mi", 140)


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
