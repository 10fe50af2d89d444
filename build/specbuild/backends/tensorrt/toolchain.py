"""TensorRT-LLM and the GPUs of the machine that builds."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specserve.cli.progress import say
from specserve.machine.checks import driver_fault, pyarrow_fault
from specserve.machine.gpu_catalog import Gpu
from specserve.machine.nvml import device_names
from specserve.machine.packages import TARGETED_RELEASE, image_for, release_of, tensorrt_llm_version

from ...errors import BuildError, listed


@dataclass(frozen=True)
class Toolchain:
    version: str
    trtllm_build: str
    gpus: Sequence[Gpu]

    def environment(self, numbers: Sequence[int]) -> dict[str, str]:
        """For a child that must build on the model of GPU that `numbers` are."""
        # Calibration spreads the whole unquantized model over all that it can see. MIG slices cannot share one.
        alike = [n for n, gpu in enumerate(self.gpus) if n not in numbers and gpu == self.gpus[numbers[0]]]
        visible = device_names(numbers if self.gpus[numbers[0]].is_slice else [*numbers, *alike])
        environment = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
        environment.pop("TRTLLM_DISABLE_UNIFIED_CONVERTER", None)  # any value selects an older loader
        return environment


def find_toolchain(gpus: Sequence[Gpu], placements: Sequence[Sequence[int]]) -> Toolchain:
    version = tensorrt_llm_version()
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which("trtllm-build", path=folders)
    problems = [*_software_problems(version, program), *_gpu_problems(gpus, placements)]
    if problems or not (version and program):
        raise BuildError(
            f"{listed(problems)}\nBuild in {image_for()} on the GPU that will serve. "
            "Without one, --dry-run prints the commands, and --backend cpu builds for the CPU."
        )
    if faults := [str(fault) for fault in (driver_fault(), pyarrow_fault()) if fault]:
        raise BuildError(listed(faults))
    if version != TARGETED_RELEASE:
        say(f"Warning: this is TensorRT-LLM {version}; specserve is written for {TARGETED_RELEASE}.")
    return Toolchain(version, os.path.abspath(program), gpus)


def _software_problems(version: str | None, program: str | None) -> list[str]:
    if version is None:
        return ['TensorRT-LLM is not installed (outside NVIDIA\'s image: pip install ".[tensorrt]").']
    if release_of(version) >= (1, 3):
        last = f"{TARGETED_RELEASE} is the last release that does"
        return [f"TensorRT-LLM {version} builds no engines; {last}. Set `backend: llmapi`."]
    if release_of(version) < (1, 0):
        return [f"TensorRT-LLM {version} is too old; specserve needs 1.0 to {TARGETED_RELEASE}."]
    return [] if program else [f"TensorRT-LLM {version} is installed, but trtllm-build is not on PATH."]


def _gpu_problems(gpus: Sequence[Gpu], placements: Sequence[Sequence[int]]) -> list[str]:
    highest = max(max(numbers) for numbers in placements)
    if not gpus:
        return ["No NVIDIA GPU is visible. Check nvidia-smi, CUDA_VISIBLE_DEVICES and Docker's --gpus."]
    if highest >= len(gpus):
        return [f"The recipe uses GPU {highest}, but only {len(gpus)} are visible, numbered from 0."]
    if any(len(numbers) > 1 and gpus[number].is_slice for numbers in placements for number in numbers):
        return ["One engine cannot span MIG slices, which NCCL does not connect. Give it one slice, or whole GPUs."]
    mixed = [{gpus[number].name for number in numbers} for numbers in placements]
    return [f"One engine cannot span {' and '.join(sorted(names))}." for names in mixed if len(names) > 1]
