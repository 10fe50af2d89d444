"""Finds a `tritonserver`: the system's if there is one, else the one in NVIDIA's pytriton wheel."""

import os
import shutil
import site
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ..runtime.api.disk import writing_to
from .endpoints import LaunchError

_IMAGE_BINARY = "/opt/tritonserver/bin/tritonserver"


@dataclass(frozen=True)
class Triton:
    command: list[str]
    environment: dict[str, str]  # added to this process's own


def find_triton(scratch: Path) -> Triton:
    """`scratch` is a folder that lasts as long as the server does."""
    if binary := system_binary():
        return Triton([binary], _python_environment())
    return embedded_triton(scratch)


def system_binary() -> str | None:
    binary = shutil.which("tritonserver") or shutil.which(_IMAGE_BINARY)
    return binary and os.path.abspath(binary)


def system_backends(binary: str) -> list[str]:
    homes = (Path(path).resolve().parents[1] / "backends" for path in (binary, _IMAGE_BINARY))
    return sorted({folder.name for home in homes for folder in home.glob("*") if folder.is_dir()})


def embedded_triton(scratch: Path) -> Triton:
    home = embedded_home()
    backend = scratch / "backends" / "python"
    with writing_to(scratch.parent, "TMPDIR"):
        # Triton refuses symbolic links here, and the wheel keeps each Python's stub elsewhere.
        shutil.copytree(home / "backends" / "python", backend, dirs_exist_ok=True)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", backend)
    # Without our own libpython first, the stub silently takes the system's.
    libraries = _prepended("LD_LIBRARY_PATH", libpython_folder(), home.parents[1] / "nvidia_pytriton.libs")
    return Triton(
        [str(home / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"],
        {**_python_environment(), "LD_LIBRARY_PATH": libraries},
    )


def embedded_home() -> Path:
    """The wheel's Triton folder, once it is known that it can run here."""
    if sys.platform != "linux":
        raise LaunchError(f"Triton runs only on Linux, and this is {sys.platform}. Use a Linux container.")
    spec = find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise LaunchError(
            "There is no tritonserver on PATH, and the embedded one is not installed. "
            'With Python 3.11 or 3.12, in a clone of specserve, run: pip install ".[cpu]"'
        )
    if not version("numpy").startswith("1."):
        raise LaunchError(f"The embedded Triton crashes with numpy {version('numpy')}. Run: pip install 'numpy<2'")
    return Path(spec.origin).parent / "tritonserver"


def libpython_folder() -> Path:
    name = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    recorded = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (recorded, recorded / multiarch, Path(sys.base_prefix, "lib")):
        if (folder / name).exists():
            return folder
    raise LaunchError(
        f"Triton's Python backend needs {name}, and {sys.executable} has none in {recorded}. Install it "
        f"(Debian: apt-get install {name.removesuffix('.so.1.0')}), or use a Python built with --enable-shared."
    )


def _python_environment() -> dict[str, str]:
    # The stub embeds Python, which takes its packages from the first python3 on PATH.
    environment = {"PATH": _prepended("PATH", Path(sys.executable).parent)}
    if site.getusersitepackages() in sys.path:  # It does not find those of `pip install --user` by itself.
        environment["PYTHONPATH"] = _prepended("PYTHONPATH", Path(site.getusersitepackages()))
    return environment


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
