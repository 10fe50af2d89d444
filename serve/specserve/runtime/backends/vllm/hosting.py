"""Finds vLLM's own Python environment, and says what its process inherits.

vLLM needs numpy 2 and the embedded Triton needs numpy 1, so they cannot share an environment.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..hosting import Fact, Job, Launch, Machine

RELEASE = "0.36"  # We use vLLM's internals, which keep moving, and 0.31 silently drops an option as it speculates.
PYTHON_VARIABLE = "SPECSERVE_VLLM_PYTHON"
ENVIRONMENT_VARIABLE = "SPECSERVE_VLLM_ENVIRONMENT"  # JSON with the variables that vLLM gets in place of Triton's
_CHANGED_FOR_TRITON = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONDONTWRITEBYTECODE")
_VERSION_PROBE = "from importlib.metadata import version; print(version('vllm'))"
_INSTALL = (
    f"Use the Dockerfile's vllm image, or run: python3 -m venv ~/vllm && ~/vllm/bin/pip install 'vllm=={RELEASE}.*' "
    f"&& export {PYTHON_VARIABLE}=~/vllm/bin/python"
)


def vllm_python() -> str:
    """The Python that the variable names, or else the one beside the `vllm` command, or else this one."""
    if named := os.environ.get(PYTHON_VARIABLE):
        return os.path.abspath(shutil.which(os.path.expanduser(named)) or named)
    command = shutil.which("vllm")
    return (command and shutil.which("python3", path=Path(command).resolve().parent)) or sys.executable


def check_machine(machine: Machine, job: Job) -> Iterator[Fact]:
    if not job.serves:  # A build only copies files.
        return
    yield _check_release(machine, vllm_python())
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":  # That is how vLLM is told to use its CPU worker.
        yield from machine.check_placement(job.gpus)


def _check_release(machine: Machine, python: str) -> Fact:
    if not (os.path.isfile(python) and os.access(python, os.X_OK)):
        return Fact("vLLM", f"{PYTHON_VARIABLE} is {os.environ.get(PYTHON_VARIABLE)!r}, which is no program.", _INSTALL)
    probe = machine.run_python(_VERSION_PROBE, python)
    version = probe.stdout.strip() if probe else RELEASE
    if version.split(".")[:2] == RELEASE.split("."):
        return Fact("vLLM", f"{version}, in {python}")
    return Fact("vLLM", f"The vllm backend needs vLLM {RELEASE}, and {python} has {version or 'none'}.", _INSTALL)


def launch(machine: Machine, gpus: Sequence[int], slots: int) -> Launch:
    python = vllm_python()
    variables = {name: os.environ.get(name) for name in _CHANGED_FOR_TRITON}
    # vLLM compiles kernels with programs that pip puts beside its Python.
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    # vLLM takes the first GPUs that it sees, so it is shown only its own.
    variables["CUDA_VISIBLE_DEVICES"] = machine.device_names(gpus) if machine.gpu_names else ""
    variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    # Triton itself is shown none, and so takes none of their memory.
    ours = {PYTHON_VARIABLE: python, ENVIRONMENT_VARIABLE: json.dumps(variables), "CUDA_VISIBLE_DEVICES": ""}
    return Launch(["--allow-gpu-metrics=false"], ours)
