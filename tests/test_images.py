"""The command lines of the GPU image and of its pods, run under a stand-in for NVIDIA's entrypoint."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from specserve import Client
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.vllm.hosting import PYTHON_VARIABLE, RELEASE
from support.commands import FREE_PORTS, cli, serving, write_recipe
from support.images import ROOT, instructions
from support.machines import STANDINS, GpuMachine, write_libcuda, write_script

NVIDIA = "/opt/nvidia/nvidia_entrypoint.sh"
STAGES = ("cpu", "torch", "vllm", "llmapi")


class Container:
    """NVIDIA's image on a driver that is too old for it, with its absolute paths moved into a folder."""

    def __init__(self, folder, patch):
        self.folder, self.entrypoint = folder, folder / "nvidia_entrypoint.sh"
        write_libcuda(folder / "driver", 12080)
        write_libcuda(folder / "compat/lib.real", 13010)
        self.entrypoint.symlink_to(STANDINS / "nvidia_entrypoint.sh")
        (folder / "bin").mkdir()
        patch.setenv("PATH", f"{folder / 'bin'}:{Path(sys.executable).parent}", prepend=":")
        patch.setenv("LD_LIBRARY_PATH", str(folder / "driver"))
        patch.setenv("_CUDA_COMPAT_PATH", str(folder / "compat"))
        patch.setenv("CUDA_VERSION", "13.1.0.036")
        patch.delenv("_CUDA_COMPAT_STATUS", raising=False)

    def moved(self, text):
        return text.replace(NVIDIA, str(self.entrypoint)).replace("/data/", f"{self.folder}/")

    def image_command(self):
        for copied in instructions("llmapi", "COPY"):
            *_, source, target = copied.split()
            if target.startswith("/usr/local/bin/"):
                assert f"!{source}\n" in (ROOT / ".dockerignore").read_text()
                write_script(self.folder / "bin" / Path(target).name, self.moved((ROOT / source).read_text()))
        return json.loads(*instructions("llmapi", "ENTRYPOINT"))

    def pod_commands(self, recipe, *options):
        printed = cli("deploy", recipe, "--no-plan", "--allow-anonymous", *options).stdout
        objects = {each["kind"]: each for each in yaml.safe_load_all(printed)}
        job, pod = (objects[kind]["spec"]["template"]["spec"] for kind in ("Job", "Deployment"))
        return [
            [
                self.moved(part).replace("/recipe/recipe.yaml", shlex.quote(str(recipe)))
                for part in [*container["command"], *container.get("args", [])]
            ]
            for container in (*job["containers"], *pod["initContainers"], *pod["containers"])
        ]


@pytest.fixture
def container(tmp_path, cache_folder):
    with GpuMachine(tmp_path / "machine", driver="570.124.06").active(), pytest.MonkeyPatch.context() as patch:
        yield Container(tmp_path / "container", patch)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def served_by_default():
    """The arguments with which each image and each service of Compose starts, and the variables that it is passed."""
    yield from ((json.loads(*instructions(stage, "CMD")), None) for stage in STAGES)
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values()
    yield from ((service["command"], service["environment"]) for service in services)


@pytest.mark.parametrize(("command", "passed"), list(served_by_default()))
def test_an_image_serves_only_with_a_secret_or_when_told_to_serve_everyone(tiny_repository, command, passed):
    arguments = [command[0], tiny_repository, *command[2:], "--dry-run"]
    assert "SPECSERVE_ALLOW_ANONYMOUS=1" in cli(*arguments, status=1).stderr
    for variable in ("SPECSERVE_SECRET", "SPECSERVE_ALLOW_ANONYMOUS"):
        assert passed is None or variable in passed
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(variable, "1")
            assert "--grpc-address=0.0.0.0" in cli(*arguments).stdout


def test_the_images_health_check_passes_on_a_server_that_has_a_secret_and_no_http(tiny_repository):
    (check,) = {instructions(stage, "HEALTHCHECK")[0].partition("CMD ")[2] for stage in STAGES}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "SPECSERVE_SECRET": "s"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = json.loads(check.replace(":8000", f":{closed.getsockname()[1]}"))
        with serving(tiny_repository, verb=("serve", "--grpc-port=0", "--metrics-port=0"), env=environment) as server:
            environment["SPECSERVE_URL"] = server.url
            assert run(*command, env=environment).returncode == 0
            assert run(*command, env=environment | {"SPECSERVE_SECRET": "wrong"}).returncode == 1


def test_each_backend_has_the_image_that_deploy_names_and_vllms_is_of_the_supported_release():
    dockerfile = (ROOT / "Dockerfile").read_text()
    for backend in BACKENDS.values():
        assert f"docker build --target {backend.image.partition(':')[2]} -t {backend.image} " in dockerfile
    assert f"ARG VLLM_IMAGE=vllm/vllm-openai:v{RELEASE}." in dockerfile
    assert instructions("vllm", "ENV")[0].startswith(f"{PYTHON_VARIABLE}=")


def test_the_image_builds_on_an_old_driver_and_prints_only_json(container, tmp_path, tiny_target):
    build = ["build", write_recipe(tmp_path, tiny_target, backend="tensorrt"), "--out", tmp_path / "repo", "--json"]
    done = run(*container.image_command(), *build)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["backend"] == "tensorrt"
    assert "A banner" in done.stderr


def test_pods_build_and_serve_on_an_old_driver_without_any_script_of_ours(container, tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, backend="tensorrt")
    job, init, server = container.pod_commands(recipe, "--mount", f"models={tiny_target.parent}")
    for command in (job, init):
        done = run(*command)
        assert done.returncode == 0, done.stderr
        assert "A banner" in done.stderr
        assert "A banner" not in done.stdout
    on_loopback = [part.replace("0.0.0.0", "127.0.0.1") for part in server]
    with serving(command=on_loopback, verb=FREE_PORTS) as running, Client(running.url) as client:
        assert client.generate("Hello", max_tokens=3, end_id=-1).usage.completion_tokens == 3
        running.process.terminate()
        assert running.process.wait(60) == 0


@pytest.mark.parametrize("has_entrypoint", [True, False])
@pytest.mark.parametrize("place", ["image", "pod"])
def test_the_command_has_the_containers_process_streams_and_status(container, tmp_path, place, has_entrypoint):
    if place == "image":
        command = container.image_command()
    else:
        command = container.pod_commands(write_recipe(tmp_path, "org/big", backend="llmapi"))[-1]
    if not has_entrypoint:  # an image that the user built on another base
        container.entrypoint.unlink()
    write_script(
        container.folder / "bin/specserve",
        'trap "exit 7" TERM; for last; do :; done; read -r line\n'
        'echo "$$|$line|$last|$_CUDA_COMPAT_STATUS"; while :; do sleep 0.02; done',
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, 'a "b" $c *'], text=True, env={**os.environ, "AIP_MODE": "x"}, **pipes) as process:
        try:
            print("typed", file=process.stdin, flush=True)
            status = "CUDA Driver OK" * has_entrypoint
            assert process.stdout.readline() == f'{process.pid}|typed|a "b" $c *|{status}\n'
            process.send_signal(signal.SIGTERM)
            assert process.wait(10) == 7
        finally:
            process.kill()
