"""TensorRT-LLM and the GPUs of the machine that builds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from specserve.cli.progress import say
from specserve.machine.gpu_catalog import Gpu
from specserve.machine.nvml import device_names
from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.backends.tensorrt.hosting import TARGETED_RELEASE, find_trtllm_build

from ...errors import BuildError


@dataclass(frozen=True)
class Toolchain:
    version: str
    trtllm_build: str
    gpus: Sequence[Gpu]

    def environment(self, numbers: Sequence[int]) -> dict[str, str]:
        """The environment of a child process that builds for the GPUs with these numbers."""
        # Calibration spreads the unquantized model over all the GPUs that it sees, which MIG slices cannot do.
        alike = [n for n, gpu in enumerate(self.gpus) if n not in numbers and gpu == self.gpus[numbers[0]]]
        visible = device_names(numbers if self.gpus[numbers[0]].is_slice else [*numbers, *alike])
        environment = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
        environment.pop("TRTLLM_DISABLE_UNIFIED_CONVERTER", None)  # Any value selects an older loader.
        return environment


def find_toolchain(gpus: Sequence[Gpu]) -> Toolchain:
    """The machine must already have passed the backend's `check_machine`."""
    version, program = tensorrt_llm_version(), find_trtllm_build()
    assert version
    assert program
    if version != TARGETED_RELEASE:
        say(f"Warning: this is TensorRT-LLM {version}; specserve is written for {TARGETED_RELEASE}.")
    return Toolchain(version, program, gpus)


def check_span(gpus: Sequence[Gpu]) -> None:
    """Raise unless one engine can run on these GPUs."""
    if len(gpus) > 1 and any(gpu.is_slice for gpu in gpus):
        raise BuildError(
            "One engine cannot span MIG slices, which NCCL does not connect. Give it one slice, or whole GPUs."
        )
    if len(names := {gpu.name for gpu in gpus}) > 1:
        raise BuildError(f"One engine cannot span {' and '.join(sorted(names))}. Choose GPUs of one model in `gpus`.")
