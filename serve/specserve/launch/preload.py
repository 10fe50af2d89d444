"""Starts Triton with `preload.c`, which hides its secrets and its shared memory, and keeps Open MPI on loopback."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..runtime.api.disk import blame_if_full
from .endpoints import LaunchError
from .security import RULE_FLAGS
from .triton import Triton

_SOURCE = Path(__file__).with_suffix(".c")
_INSTALL = "Install gcc or clang with the C library's headers, or run: pip install ziglang"


def compilers() -> list[list[str]]:
    """The system's come first, since Zig's takes half a second longer. NVIDIA's images have clang."""
    found = [[path] for name in ("gcc", "clang") if (path := shutil.which(name))]
    if find_spec("ziglang"):
        target = f"{platform.machine()}-linux-gnu.2.17"
        found.append([sys.executable, "-m", "ziglang", "cc", "-target", target, "-rtlib=none"])
    if not found:
        raise LaunchError(f"Keeping Triton's secrets and prompts from other users needs a C compiler. {_INSTALL}")
    return found


@contextmanager
def preloaded(triton: Triton, scratch: Path) -> Iterator[Triton]:
    """The same command with its secrets moved to the environment. Without the library, Triton refuses what is left."""
    command, environment = list(triton.command), dict(triton.environment)
    for index, argument in enumerate(command):
        if (flag := argument.partition("=")[0]) in RULE_FLAGS:
            variable = f"SPECSERVE_ARGUMENT_{index}"
            command[index], environment[variable] = f"{flag}=@{variable}", argument
    # It is loaded from memory, because the temporary folder may be mounted with `noexec`.
    with open(os.memfd_create("specserve-preload"), "wb", buffering=0) as library:
        library.write(_compiled(scratch))
        path = f"/proc/{os.readlink('/proc/self')}/fd/{library.fileno()}"  # mpirun does not pass descriptors on.
        environment["LD_PRELOAD"] = ":".join(filter(None, [os.environ.get("LD_PRELOAD"), path]))
        yield Triton(command, environment)


def _compiled(scratch: Path) -> bytes:
    (folder := scratch / "preload").mkdir()
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR", "TMPDIR"), str(folder))
    for compiler in compilers():
        command = [*compiler, "-shared", "-fPIC", "-O2", str(_SOURCE), "-o", str(folder / "preload.so")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | caches)
        if not done.returncode:
            return (folder / "preload.so").read_bytes()
    blame_if_full(scratch.parent, "TMPDIR")
    raise LaunchError(f"{_SOURCE} could not be compiled. {_INSTALL}\n{done.stderr[-2000:]}")
