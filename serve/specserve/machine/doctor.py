"""Examines this machine for `specserve doctor`. Neither torch nor CUDA is loaded into this process."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ..runtime.backends import BACKENDS
from ..runtime.backends.hosting import Fact, Job
from .checks import ThisMachine, check_embedded_triton, protobuf_fault
from .nvml import nvml_failure
from .packages import install_command, installed, system_triton, triton_backends

_GIB = 2**30
_SHM_GIB, _DISK_GIB = 1, 10
_TORCH_PROBE = """
import importlib.util, json
answer = None
if importlib.util.find_spec("torch"):
    import torch
    answer = [torch.__version__, torch.version.cuda, torch.cuda.is_available() and torch.cuda.device_count()]
print(json.dumps(answer))
"""


@dataclass(frozen=True)
class Readiness:
    backend: str
    device: str
    serves: bool
    in_process: bool
    missing: list[str]  # the names of the facts that stop it

    def __str__(self) -> str:
        needs = f"needs {', '.join(self.missing)}"
        if self.serves:
            return f"yes, on the {self.device}"
        return f"in process only, on the {self.device}; serving {needs}" if self.in_process else f"no; it {needs}"


def examine() -> tuple[dict[str, Fact], list[Readiness]]:
    """Every fact about this machine by its name, and what those mean for each backend."""
    machine, triton = ThisMachine(), _triton()
    own = {name: list(machine.check(backend, Job(builds=True, serves=True))) for name, backend in BACKENDS.items()}
    found = [
        Fact("Python", f"{platform.python_version()} on {sys.platform} {platform.machine()}, at {sys.executable}"),
        machine.check_extra("build"),
        protobuf_fault() or Fact("protobuf", str(installed("protobuf"))),
        *triton,
        *_torch(bool(machine.gpus)),
        _gpus(machine),
        *(fact for each in own.values() for fact in each),
        _shared_memory(),
        _disk(),
    ]
    facts, backends = {fact.name: fact for fact in found}, []
    unserved = [fact.name for fact in triton if fact.stops]
    for name, backend in BACKENDS.items():
        needed = [*(facts[need] for need in (*backend.needs, "protobuf")), *own[name]]
        lacking = list(dict.fromkeys(fact.name for fact in needed if fact.stops))
        on_gpu = backend.device == "gpu" or (backend.device == "any" and facts["CUDA"].ok)
        serves, in_process = not (lacking or unserved), backend.in_process and not lacking
        backends.append(Readiness(name, "GPU" if on_gpu else "CPU", serves, in_process, lacking + unserved))
    return facts, backends


def advice(facts: Mapping[str, Fact], backends: list[Readiness]) -> str:
    """The best backend here, in a sentence."""

    def rank(each: Readiness) -> tuple[bool, ...]:
        """Prefer a backend that runs on a GPU, then one that can serve, and then one made for that device alone."""
        return each.device == "CPU", not each.serves, BACKENDS[each.backend].device != each.device.lower()

    best = min((each for each in backends if each.serves or each.in_process), key=rank, default=None)
    words = "Nothing here can do speculative decoding yet."
    if best:
        how = "" if best.serves else ", without a server (`specserve generate --recipe`)"
        words = f"This machine can do speculative decoding with `backend: {best.backend}`, on the {best.device}{how}."
    if facts["protobuf"].stops:  # No extra would help.
        return f"{words} {facts['protobuf']}"
    if facts["CUDA"].ok and not (best and best.device == "GPU"):
        nearest = facts["[torch]"] if facts["torch"].ok else facts["torch"]
        return f"{words} The shortest way to use its GPU is `backend: torch`. {nearest.fix}"
    return words if best else f"{words} The shortest way is `backend: cpu`. {facts['[cpu]'].fix}"


def _torch(has_gpu: bool) -> list[Fact]:
    no_cuda = Fact("CUDA", "needs torch", "Install torch first.")
    try:
        probe = subprocess.run([sys.executable, "-c", _TORCH_PROBE], capture_output=True, text=True, timeout=300)
        answer = json.loads(probe.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return [Fact("torch", "hangs as it loads", "Check the NVIDIA driver with nvidia-smi."), no_cuda]
    except (ValueError, IndexError):
        reason = (probe.stderr.strip().splitlines() or ["it crashed"])[-1]
        return [Fact("torch", f"does not load: {reason}", install_command("torch")), no_cuda]
    if answer is None:
        return [Fact("torch", "not installed", install_command("torch")), no_cuda]
    version, cuda, devices = answer
    too_old = Version(version).release < (2, 6)
    torch = Fact("torch", version, "Upgrade it to 2.6 or later." if too_old else "")
    if devices:
        return [torch, Fact("CUDA", f"{cuda}, and torch sees {devices} of this machine's GPUs")]
    if not cuda:
        return [torch, Fact("CUDA", "this torch is built without it", "Install a CUDA build of torch.")]
    fix = f"Upgrade the NVIDIA driver to one that supports CUDA {cuda}." if has_gpu else "Make a GPU visible."
    return [torch, Fact("CUDA", f"torch is built for {cuda}, but can use no GPU", fix)]


def _gpus(machine: ThisMachine) -> Fact:
    if not (gpus := machine.gpus):
        found = f"none visible (NVML: {failure})" if (failure := nvml_failure()) else "none visible"
        return Fact("GPUs", found, "Check nvidia-smi and CUDA_VISIBLE_DEVICES; give Docker --gpus all.")
    found = ", ".join(f"{gpu.name} ({gpu.memory_gib:.0f} GiB, SM {gpu.sm})" for gpu in gpus)
    return Fact("GPUs", found, "" if any(gpu.sm >= 80 for gpu in gpus) else "TensorRT-LLM needs Ampere or newer.")


def _triton() -> list[Fact]:
    if not (binary := system_triton()):
        return list(check_embedded_triton())
    backends = triton_backends(binary)
    found = f"{binary}, with backends: {', '.join(backends) or 'none'}"
    return [
        Fact("Triton", found, "" if "python" in backends else "Use a Triton image that has the python backend."),
        Fact("libpython", "comes with this Triton"),
        Fact("numpy", str(installed("numpy"))),
    ]


def _shared_memory() -> Fact:
    if not os.access("/dev/shm", os.W_OK):
        return Fact("/dev/shm", "absent or read-only", "Mount a tmpfs there.")
    free = shutil.disk_usage("/dev/shm").free / _GIB
    fix = "Triton passes tensors through it, and fails under load. Give Docker --shm-size 2g."
    return Fact("/dev/shm", f"{free:.2f} GiB free", fix if free < _SHM_GIB else "")


def _disk() -> Fact:
    cache = Path(os.environ.get("SPECSERVE_CACHE") or "~/.cache").expanduser().absolute()
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        return Fact("disk", f"{existing} is read-only", "Set SPECSERVE_CACHE to a folder that you can write.")
    free = shutil.disk_usage(existing).free / _GIB
    fix = "Weights and engines need several times a model's size. Run `specserve cache prune`, or move SPECSERVE_CACHE."
    return Fact("disk", f"{free:.0f} GiB free at {cache}", fix if free < _DISK_GIB else "")
