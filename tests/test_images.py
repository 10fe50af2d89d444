"""The command lines of the GPU image and of its pods, run under a stand-in for NVIDIA's entrypoint."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from specserve import Client
from support.commands import FREE_PORTS, cli, serving, write_recipe
from support.images import ROOT, instructions
from support.machines import STANDINS, GpuMachine, write_libcuda, write_script

NVIDIA = "/opt/nvidia/nvidia_entrypoint.sh"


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
        objects = {
            each["kind"]: each for each in yaml.safe_load_all(cli("deploy", recipe, "--no-plan", *options).stdout)
        }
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
