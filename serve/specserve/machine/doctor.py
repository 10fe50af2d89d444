"""The things that a backend may need of a machine. Neither torch nor CUDA is loaded into this process."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from ..launch.endpoints import LaunchError
from ..launch.triton import embedded_home, libpython_folder, system_backends, system_binary
from ..runtime.backends import BACKENDS
from .checks import Fault, driver_fault, openai_fault, protobuf_fault, pyarrow_fault
from .nvml import driver_version, nvml_failure, visible_gpus
from .packages import (
    TARGETED_RELEASE,
    has_engines,
    has_llm_api,
    image_for,
    install_command,
    installed,
    missing_modules,
    tensorrt_llm_version,
)

_TRITON = ("Triton", "libpython", "numpy")


@dataclass(frozen=True)
class Fact:
    name: str
    found: str
    fix: str = ""  # empty where all is well
    fatal: bool = True  # whether a backend that needs it is stopped until the fix is made

    @property
    def ok(self) -> bool:
        return not self.fix


@dataclass(frozen=True)
class Readiness:
    backend: str
    device: str
    serves: bool
    in_process: bool
    missing: list[str]  # names of facts

    def __str__(self) -> str:
        needs = f"needs {', '.join(self.missing)}"
        if self.serves:
            return f"yes, on the {self.device}"
        return f"in process only, on the {self.device}; serving {needs}" if self.in_process else f"no; it {needs}"


def readiness(facts: Mapping[str, Fact]) -> list[Readiness]:
    found, stopping = [], {name for name, fact in facts.items() if fact.fatal and not fact.ok}
    for name, backend in BACKENDS.items():
        lacking, unserved = ([need for need in needs if need in stopping] for needs in (backend.needs, _TRITON))
        on_gpu = backend.device == "gpu" or (backend.device == "any" and facts["CUDA"].ok)
        serves, in_process = not (lacking or unserved), backend.in_process and not lacking
        found.append(Readiness(name, "GPU" if on_gpu else "CPU", serves, in_process, lacking + unserved))
    return found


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
    if facts["protobuf"].fatal and not facts["protobuf"].ok:  # no extra would help
        return f"{words} {facts['protobuf'].found} {facts['protobuf'].fix}"
    if facts["CUDA"].ok and not (best and best.device == "GPU"):
        nearest = facts["[torch]"] if facts["torch"].ok else facts["torch"]
        return f"{words} The shortest way to use its GPU is `backend: torch`. {nearest.fix}"
    return words if best else f"{words} The shortest way is `backend: cpu`. {facts['[cpu]'].fix}"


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


def gather() -> dict[str, Fact]:
    gpus = _gpus()
    facts = [
        Fact("Python", f"{platform.python_version()} on {sys.platform} {platform.machine()}, at {sys.executable}"),
        _extra("build"),
        *(_extra(name) for name in sorted(BACKENDS) if BACKENDS[name].modules),
        *_torch(gpus.ok),
        gpus,
        _driver(),
        *_tensorrt_llm(),
        *_packages(),
        *_triton(),
        _shared_memory(),
        _disk(),
    ]
    return {fact.name: fact for fact in facts}


def _condition(name: str, found: str, fault: Fault | None) -> Fact:
    return Fact(name, fault.found, fault.fix, fault.fatal) if fault else Fact(name, found)


def _driver() -> Fact:
    if version := driver_version():
        return _condition("driver", version, driver_fault())
    # The backends already list the GPUs as missing.
    return Fact("driver", "not found", "To use a GPU, install NVIDIA's driver; give Docker --gpus all.", fatal=False)


def _packages() -> list[Fact]:
    faults = {"protobuf": protobuf_fault(), "openai": None, "pyarrow": None}
    if tensorrt_llm_version():  # nothing else of ours needs these two
        faults |= {"openai": openai_fault(), "pyarrow": pyarrow_fault()}
    return [
        _condition(name, installed(name) or "not installed, and not needed", fault) for name, fault in faults.items()
    ]


def _extra(name: str) -> Fact:
    if missing := missing_modules(name):
        return Fact(f"[{name}]", f"lacks {', '.join(missing)}", install_command(name))
    return Fact(f"[{name}]", "installed")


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


def _gpus() -> Fact:
    gpus = visible_gpus()
    if not gpus:
        found = f"none visible (NVML: {failure})" if (failure := nvml_failure()) else "none visible"
        return Fact("GPUs", found, "Check nvidia-smi and CUDA_VISIBLE_DEVICES; give Docker --gpus all.")
    found = ", ".join(f"{gpu.name} ({gpu.memory_gib:.0f} GiB, SM {gpu.sm})" for gpu in gpus)
    return Fact("GPUs", found, "" if any(gpu.sm >= 80 for gpu in gpus) else "TensorRT-LLM needs Ampere or newer.")


def _tensorrt_llm() -> list[Fact]:
    version, use_image = tensorrt_llm_version(), f"Use {image_for()}."
    mpirun = shutil.which("mpirun")
    builder = shutil.which("trtllm-build") or shutil.which("trtllm-build", path=Path(sys.executable).parent)
    if version is None:
        llm_api, engines = (
            Fact("TensorRT-LLM", "not installed", use_image),
            Fact("engines", "needs TensorRT-LLM", use_image),
        )
    else:
        llm_api = Fact(
            "TensorRT-LLM",
            version,
            "" if has_llm_api(version) else f"llmapi needs {TARGETED_RELEASE} or later. {use_image}",
        )
        if not has_engines(version):
            way = "Set `backend: llmapi`, or use" if llm_api.ok else "Use"
            engines = Fact(
                "engines", f"TensorRT-LLM {version} builds none that specserve can run", f"{way} {image_for()}."
            )
        else:
            engines = Fact("engines", builder or "no trtllm-build on PATH", "" if builder else use_image)
    return [llm_api, engines, Fact("mpirun", mpirun or "not on PATH", "" if mpirun else "apt-get install openmpi-bin")]


def _triton() -> list[Fact]:
    numpy, use_image = metadata.version("numpy"), f"Use {image_for()}."
    if binary := system_binary():
        backends = system_backends(binary)
        found = f"{binary}, with backends: {', '.join(backends) or 'none'}"
        return [
            Fact("Triton", found, "" if "python" in backends else "Use a Triton image that has the python backend."),
            Fact("tensorrtllm backend", *(("present", "") if "tensorrtllm" in backends else ("absent", use_image))),
            Fact("libpython", "comes with this Triton"),
            Fact("numpy", numpy),
        ]
    try:
        triton = Fact("Triton", f"embedded, at {embedded_home()}, with backends: python")
    except LaunchError as error:
        triton = Fact("Triton", "none", str(error))
    try:
        libpython = Fact("libpython", str(libpython_folder()))
    except LaunchError as error:
        libpython = Fact("libpython", "not found", str(error))
    pin = "" if numpy.startswith("1.") else "The embedded Triton crashes with it. Run: pip install 'numpy<2'"
    return [triton, Fact("tensorrtllm backend", "absent", use_image), libpython, Fact("numpy", numpy, pin)]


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
