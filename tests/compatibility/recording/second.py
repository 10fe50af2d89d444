"""Uses release 0.2.0 as a user would, and keeps what it stores. It runs beside that release's source."""

import os
import shutil
from pathlib import Path

import specserve
from compatibility.deployment import SECRET, deployed, gpu_machine, run_app
from compatibility.pins import reports
from compatibility.pins.command_line import describe_commands
from compatibility.pins.triton import describe_model
from compatibility.recording.recipes import BACKENDS
from compatibility.recording.writing import WORK, answers, record_reports, write
from compatibility.release import SECOND, recorded, unpack
from support.commands import cli, serving

HEADS = WORK / "source/tests/heads/fixtures"
WITH_A_HEAD = """\
name: tiny
backend: torch
target: {model: ../models/head-target}
draft: {model: ../models/eagle3}
"""


def lay_out_inputs(first):
    """The first release's models and recipes, so that its engines fit them."""
    shutil.copytree(first / "models", WORK / "models")
    shutil.copytree(HEADS / "target", WORK / "models/head-target")
    shutil.copytree(HEADS / "overfit/eagle3", WORK / "models/eagle3")
    shutil.copytree(WORK / "source/build/specbuild/recipes", WORK / "recipes")
    for backend in BACKENDS:
        shutil.copy(first / f"recipes/{backend}.yaml", WORK / "recipes")
    (WORK / "recipes/head.yaml").write_text(WITH_A_HEAD)


def record_repositories(first, prompts):
    recipes, repositories, served = WORK / "recipes", WORK / "repositories", {}
    old = ["--target-engine", first / "engines/cpu/target", "--draft-engine", first / "engines/cpu/draft"]
    cli("repo", recipes / "cpu.yaml", *old, "--out", repositories / "format-1")
    for name in ("cpu", "torch", "head"):
        cli("build", recipes / f"{name}.yaml", "--out", repositories / name, "--remote-cache", f"file://{WORK}/remote")
    cli("engines", recipes / "cpu.yaml", "--out", WORK / "engines/cpu")
    write("reports/push", reports.report(["push", repositories / "cpu", f"file://{WORK}/pushed"]))
    write("reports/pull", reports.report(["pull", f"file://{WORK}/pushed", "--out", WORK / "out/pull"]))
    with gpu_machine(WORK / "machine", WORK / "source"):
        for backend in ("tensorrt", "llmapi"):
            cli("build", recipes / f"{backend}.yaml", "--out", repositories / backend)
        cli("engines", recipes / "tensorrt.yaml", "--out", WORK / "engines/tensorrt")
        for folder in sorted(repositories.iterdir()):
            with serving(folder) as server, specserve.Client(server.url) as client:
                served[folder.name] = answers(client, prompts[:1] if folder.name == "head" else prompts)
    write("answers", served)
    write("cache", {entry["key"]: entry for entry in reports.report(["cache"])["entries"]})


def record_server(prompt):
    with deployed(WORK / "deployment", WORK / "models") as server:
        write("tensors", describe_model(server, SECRET))
        os.environ |= {"SPECSERVE_URL": server.url, "SPECSERVE_SECRET": SECRET}
        for name, command in reports.WITH_SERVER.items():
            write(f"reports/{name}", reports.report(command))
        write("app", run_app(WORK / "source", server, prompt))


def main():
    assert specserve.__version__ == SECOND
    assert Path(specserve.__file__).is_relative_to(WORK)
    write("commands", describe_commands())
    lay_out_inputs(first := unpack(WORK / "first"))
    prompts = [answer["prompt"] for answer in recorded("answers")["cpu"]["greedy"]]
    record_repositories(first, prompts)
    record_reports()
    record_server(prompts[0])


if __name__ == "__main__":
    main()
