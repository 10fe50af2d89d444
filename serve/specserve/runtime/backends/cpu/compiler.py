"""Compiles the C in `kernels/` into a library, and finds the one that a repository carries."""

import functools
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...api.errors import SpecserveError
from ...api.files import blame_if_full
from ...api.manifest import RepositoryError

SOURCES = Path(__file__).with_name("kernels")
FOLDER = "kernels"  # In a repository, it is beside the engines' folders.
FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-fvisibility=hidden", "-fno-math-errno"),
    "-ffp-contract=off",  # If the compiler fused where it liked, a row's bits would depend on the rows beside it.
    "-Wno-psabi",  # It is about passing vectors between files, which the kernels never do.
    "-mcpu=baseline",  # Each instruction set is turned on only for its own file, and chosen at run time.
)
_RECORD = "kernels.json"
_VERSION = 1


def host_target() -> str:
    """This machine's kind, as Zig names it."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    linux = "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    return f"{machine}-" + {"darwin": "macos", "win32": "windows-gnu"}.get(sys.platform, linux)


@functools.cache
def identity() -> dict[str, str]:
    """All that a library must share with this code and this machine to be loaded."""
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.name.encode() + path.read_bytes())
    return {"sources": digest.hexdigest(), "target": host_target()}


def require_compiler() -> None:
    if find_spec("ziglang") is None:
        raise SpecserveError(
            "The cpu backend's kernels must be compiled for this machine, but this environment lacks ziglang. "
            'In a clone of specserve, run: pip install ".[cpu]"'
        )


def run_compiler(arguments: Sequence[str | Path], target: str) -> None:
    require_compiler()
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *FLAGS, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch:  # Zig's own cache would otherwise stay in the home folder.
        environment = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch, **os.environ}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            blame_if_full(Path(scratch).parent, "TMPDIR")
            raise SpecserveError(
                f"The cpu backend's kernels could not be compiled for {target}:\n{done.stderr[-2000:]}"
            )


def write_kernels(folder: Path) -> Path:
    """Write the library for this kind of machine, and its record. Return the library."""
    library = folder / ("kernels.dll" if sys.platform == "win32" else "kernels.so")
    run_compiler(["-shared", "-fPIC", "-s", "-pthread", *sorted(SOURCES.glob("*.c")), "-o", library], host_target())
    record = {"version": _VERSION, **identity(), "file": library.name, "sha256": _sha256(library)}
    (folder / _RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
    return library


def stored_library(folder: Path) -> Path | None:
    """The library in a folder that `write_kernels` filled, unless it is for other code or another kind of machine.

    Its checksum is always checked, because damaged code would crash the process.
    """
    if not (folder / _RECORD).exists():
        return None
    try:
        record = dict(json.loads((folder / _RECORD).read_bytes()))
        if not identity().items() <= record.items():
            return None
        if _sha256(library := folder / Path(record["file"]).name) != record["sha256"]:
            raise ValueError("the library's SHA-256 is not the one that was built")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RepositoryError(f"{folder} is damaged ({error}). Copy or build the repository again.") from error
    return library


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
