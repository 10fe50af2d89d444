"""Packages and drivers that are installed but do not work together. `doctor`, `serve` and `build` all ask here."""

import importlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .nvml import driver_version
from .packages import installed

NVIDIA_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"

_OPENAI_FLOOR = "1.108.1"
_CUDA_PROBE = (
    "import ctypes; version = ctypes.c_int(); "
    "ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(version)); print(version.value)"
)


@dataclass(frozen=True)
class Fault:
    found: str
    fix: str
    fatal: bool = True  # false where it is unsupported, but works

    def __str__(self) -> str:
        return f"{self.found} {self.fix}"


def protobuf_fault() -> Fault | None:
    """tritonclient loads under some releases that it does not declare, and fails under some that it does."""
    version, accepted = installed("protobuf"), _accepted_protobuf()
    client, fix = f"tritonclient {installed('tritonclient')}", f"Run: pip install --upgrade 'protobuf{accepted}'"
    try:
        importlib.import_module("tritonclient.grpc")
    except Exception as error:  # protobuf's releases refuse generated code with errors of several types
        reason = str(error.__cause__ or error).partition("\n")[0].partition(". ")[0]
        if version and version in accepted and "protobuf" not in reason.lower():
            return Fault(f"{client} does not load ({reason}).", "Run: pip install --upgrade 'tritonclient[grpc]'")
        return Fault(f"{client} does not load with protobuf {version or 'missing'} ({reason}).", fix)
    if version and not accepted.contains(version, prereleases=True):
        return Fault(f"{client} loads with protobuf {version}, but supports only {accepted}.", fix, fatal=False)
    return None


def _accepted_protobuf() -> SpecifierSet:
    lines = metadata.requires("tritonclient") if installed("tritonclient") else None
    requirements = map(Requirement, lines or [])
    return next((each.specifier for each in requirements if each.name == "protobuf"), SpecifierSet())


def openai_fault() -> Fault | None:
    """An old openai breaks only the LLM API, whose executor imports TensorRT-LLM's OpenAI server."""
    version = installed("openai")
    if version and Version(version) >= Version(_OPENAI_FLOOR):
        return None
    here = f"this environment has {version}" if version else "it is not installed"
    return Fault(
        f"TensorRT-LLM's LLM API loads no model without openai {_OPENAI_FLOOR} or later, and {here}.",
        f"Use the Dockerfile's llmapi image, or run: pip install 'openai>={_OPENAI_FLOOR},<3'",
    )


def pyarrow_fault() -> Fault | None:
    """This fault breaks any import of tensorrt_llm. Serving engines needs no such import."""
    pyarrow, numpy = installed("pyarrow"), installed("numpy")
    if not (pyarrow and numpy):
        return None
    probe = _python("import pyarrow")
    if not (probe and probe.returncode and "numpy" in probe.stderr.lower()):
        return None
    wanted = "'pyarrow<26'" if Version(numpy).major < 2 else "--upgrade pyarrow"
    return Fault(
        f"pyarrow {pyarrow} refuses numpy {numpy}, so TensorRT-LLM cannot be imported.", f"Run: pip install {wanted}"
    )


def driver_fault() -> Fault | None:
    """In NVIDIA's image, whether the CUDA library that a process gets is a major release behind the image."""
    folder, needed = os.environ.get("_CUDA_COMPAT_PATH"), re.match(r"(\d+)\.\d+", os.environ.get("CUDA_VERSION", ""))
    if not (folder and needed):
        return None
    # The loader is asked, since a link, LD_LIBRARY_PATH or the container runtime may each supply a newer library.
    probe = _python(_CUDA_PROBE)
    loaded = int(probe.stdout) if probe and probe.stdout.strip().isdecimal() else 0
    if not loaded or loaded // 1000 >= int(needed[1]):
        return None
    found = (
        f"This image needs CUDA {needed[1]}, but driver {driver_version() or 'of this machine'} supports only "
        f"{loaded // 1000}.{loaded % 1000 // 10}"
    )
    upgrade = f"the driver to one that supports CUDA {needed[0]}"
    status = os.environ.get("_CUDA_COMPAT_STATUS")  # the entrypoint leaves the result of its own trial here
    if status and status != "CUDA Driver OK":
        return Fault(f"{found}, and forward compatibility does not work here ({status}).", f"Upgrade {upgrade}.")
    if status or os.path.exists(f"{folder}/lib"):
        return Fault(
            f"{found}, and the forward-compatibility libraries are not on the library path.",
            f"Put {folder}/lib.real first in LD_LIBRARY_PATH, or upgrade {upgrade}.",
        )
    return Fault(
        f"{found}, and the forward-compatibility link {folder}/lib is missing because NVIDIA's entrypoint did not run.",
        f"Put {NVIDIA_ENTRYPOINT} before the command, or upgrade {upgrade}.",
    )


def _python(code: str) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:  # a slow machine is no reason to refuse
        return None
