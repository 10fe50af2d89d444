"""The checks of a machine that are not one backend's own. `doctor`, `build` and `serve` all ask here."""

import importlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ..cli.progress import say
from ..runtime.api.errors import SpecserveError
from ..runtime.backends.hosting import NVIDIA_ENTRYPOINT, Fact, Job
from ..runtime.backends.record import Backend
from ..runtime.engine.resources import cpu_count
from . import nvml, packages
from .gpu_catalog import Gpu, is_called
from .packages import installed

_CUDA_PROBE = (
    "import ctypes; version = ctypes.c_int(); "
    "ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(version)); print(version.value)"
)


def require(facts: Iterable[Fact], error: type[SpecserveError], advice: str = "") -> None:
    """Raise the error if any of the facts stops the job. Otherwise, warn of the lesser faults."""
    faults = [fact for fact in dict.fromkeys(facts) if not fact.ok]
    if stopping := [str(fact) for fact in faults if fact.stops]:
        raise error("\n".join([*stopping, advice]).strip())
    for fact in faults:
        say(f"Warning: {fact}")


class ThisMachine:
    """The `Machine` that backends are given. Each slow answer is found only once."""

    version = staticmethod(installed)
    device_names = staticmethod(nvml.device_names)

    def __init__(self) -> None:
        self._probes: dict[tuple[str, ...], subprocess.CompletedProcess[str] | None] = {}

    def check(self, backend: Backend, job: Job) -> Iterator[Fact]:
        if backend.modules and job.serves:
            yield self.check_extra(backend.name)
        yield from backend.check_machine(self, job)

    @cached_property
    def gpus(self) -> list[Gpu]:
        return nvml.visible_gpus()

    @property
    def gpu_names(self) -> list[str]:
        return [gpu.name for gpu in self.gpus]

    @property
    def cpu_count(self) -> int:
        return cpu_count()

    @property
    def has_mig_slices(self) -> bool:
        return any(gpu.is_slice for gpu in self.gpus)

    def is_gpu(self, number: int, name: str, or_its_card: bool = False) -> bool:
        gpu = self.gpus[number]
        return is_called(gpu, name) or (or_its_card and is_called(replace(gpu, name=gpu.card_name), name))

    def triton_backends(self) -> list[str] | None:
        return packages.triton_backends(binary) if (binary := packages.system_triton()) else None

    def run_python(self, code: str, python: str = sys.executable) -> subprocess.CompletedProcess[str] | None:
        if (command := (python, "-c", code)) not in self._probes:
            try:
                self._probes[command] = subprocess.run(command, capture_output=True, text=True, timeout=60)
            except subprocess.TimeoutExpired:  # A slow machine is no reason to refuse.
                self._probes[command] = None
        return self._probes[command]

    def check_extra(self, name: str) -> Fact:
        if missing := packages.missing_modules(name):
            found = f"This environment lacks {', '.join(missing)} of the [{name}] extra."
            return Fact(f"[{name}]", found, packages.install_command(name))
        return Fact(f"[{name}]", "installed")

    def check_placement(self, gpus: Sequence[int]) -> Iterator[Fact]:
        if gpus and max(gpus) >= len(self.gpus):
            found = f"The model uses GPU {max(gpus)}, but only {len(self.gpus)} are visible, numbered from 0."
            none = f"No NVIDIA GPU is visible, and the model uses GPU {max(gpus)}."
            fix = "Check nvidia-smi, CUDA_VISIBLE_DEVICES and Docker's --gpus."
            yield Fact("GPUs", found if self.gpus else none, fix)

    def check_driver(self) -> Fact:
        """In NVIDIA's image, the CUDA library that a process gets must not be a major release behind the image."""
        if not (driver := nvml.driver_version()):  # The check of the GPUs is the one that stops a backend.
            fix = "To use a GPU, install it; give Docker --gpus all."
            return Fact("driver", "NVIDIA's driver was not found.", fix, fatal=False)
        folder = os.environ.get("_CUDA_COMPAT_PATH")
        if folder and (needed := re.match(r"(\d+)\.\d+", os.environ.get("CUDA_VERSION", ""))):
            # The loader is asked, since a link, LD_LIBRARY_PATH or the container runtime may supply a newer library.
            probe = self.run_python(_CUDA_PROBE)
            loaded = int(probe.stdout) if probe and probe.stdout.strip().isdecimal() else 0
            if loaded and loaded // 1000 < int(needed[1]):
                supported = f"{loaded // 1000}.{loaded % 1000 // 10}"
                found = f"This image needs CUDA {needed[1]}, but driver {driver} supports only {supported}"
                return _without_forward_compatibility(found, folder, needed[0])
        return Fact("driver", driver)


def _without_forward_compatibility(found: str, folder: str, cuda: str) -> Fact:
    upgrade = f"the driver to one that supports CUDA {cuda}"
    status = os.environ.get("_CUDA_COMPAT_STATUS")  # NVIDIA's entrypoint leaves the result of its own trial here.
    if status and status != "CUDA Driver OK":
        cause, fix = f"forward compatibility does not work here ({status})", f"Upgrade {upgrade}."
    elif status or os.path.exists(f"{folder}/lib"):
        cause = "the forward-compatibility libraries are not on the library path"
        fix = f"Put {folder}/lib.real first in LD_LIBRARY_PATH, or upgrade {upgrade}."
    else:
        cause = f"the forward-compatibility link {folder}/lib is missing because NVIDIA's entrypoint did not run"
        fix = f"Put {NVIDIA_ENTRYPOINT} before the command, or upgrade {upgrade}."
    return Fact("driver", f"{found}, and {cause}.", fix)


def check_embedded_triton() -> Iterator[Fact]:
    """What it takes to run the Triton in NVIDIA's pytriton wheel."""
    if sys.platform != "linux":
        yield Fact("Triton", f"Triton runs only on Linux, and this is {sys.platform}.", "Use a Linux container.")
    elif home := packages.embedded_home():
        yield Fact("Triton", f"embedded, at {home}, with backends: python")
    else:
        found = "There is no tritonserver on PATH, and the embedded one is not installed."
        yield Fact("Triton", found, 'With Python 3.11 or 3.12, in a clone of specserve, run: pip install ".[cpu]"')
    if folder := packages.libpython_folder():
        yield Fact("libpython", str(folder))
    else:
        found = f"Triton's Python backend needs {packages.LIBPYTHON}, and {sys.executable} has none."
        debian = f"apt-get install {packages.LIBPYTHON.removesuffix('.so.1.0')}"
        yield Fact("libpython", found, f"Install it (Debian: {debian}), or use a Python built with --enable-shared.")
    if (numpy := metadata.version("numpy")).startswith("1."):
        yield Fact("numpy", numpy)
    else:
        yield Fact("numpy", f"The embedded Triton crashes with numpy {numpy}.", "Run: pip install 'numpy<2'")


def protobuf_fault() -> Fact | None:
    """tritonclient loads under some releases that it does not declare, and fails under some that it does."""
    version, accepted = installed("protobuf"), _accepted_protobuf()
    client, fix = f"tritonclient {installed('tritonclient')}", f"Run: pip install --upgrade 'protobuf{accepted}'"
    try:
        importlib.import_module("tritonclient.grpc")
    except Exception as error:  # protobuf's releases refuse generated code with errors of several types
        reason = str(error.__cause__ or error).partition("\n")[0].partition(". ")[0]
        if version and version in accepted and "protobuf" not in reason.lower():
            return Fact(
                "protobuf", f"{client} does not load ({reason}).", "Run: pip install --upgrade 'tritonclient[grpc]'"
            )
        return Fact("protobuf", f"{client} does not load with protobuf {version or 'missing'} ({reason}).", fix)
    if version and not accepted.contains(version, prereleases=True):
        return Fact(
            "protobuf", f"{client} loads with protobuf {version}, but supports only {accepted}.", fix, fatal=False
        )
    return None


def _accepted_protobuf() -> SpecifierSet:
    lines = metadata.requires("tritonclient") if installed("tritonclient") else None
    requirements = map(Requirement, lines or [])
    return next((each.specifier for each in requirements if each.name == "protobuf"), SpecifierSet())
