"""TensorRT-LLM and the GPUs of the machine that builds, and the child processes that run its tools."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specserve.cli.progress import say, waiting
from specserve.launch.signals import ending_with_us, exiting_on_signals
from specserve.machine.gpu_catalog import Gpu
from specserve.machine.nvml import device_names
from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.api.files import blame_if_full
from specserve.runtime.backends.tensorrt.hosting import TARGETED_RELEASE, find_trtllm_build

from ...errors import BuildError

_TAIL_LINES = 20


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


def run_child(job: str, command: Sequence[str], folder: Path, log: Path, environment: Mapping[str, str]) -> None:
    """Run a long child process with its output in a log."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output, waiting(f"{job} (log: {log})"):
        output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
        output.flush()
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=ending_with_us(signal.SIGKILL),
        )
        try:
            with exiting_on_signals():  # A cancelled CI job gets SIGTERM, which by default skips the clean-up.
                status = child.wait()
        finally:  # Its workers are ended too, or they would keep the GPU.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if status:
        blame_if_full(log.parent)
        blame_if_full(Path(tempfile.gettempdir()), "TMPDIR")
        with log.open(encoding="utf-8", errors="replace") as lines:
            tail = "".join(f"  {line[:400].rstrip()}\n" for line in deque(lines, _TAIL_LINES))
        how = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"failed with status {status}"
        raise BuildError(f"{job} {how}. Its last lines:\n{tail}The whole log is {log}")
