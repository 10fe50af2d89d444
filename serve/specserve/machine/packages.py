"""The installed packages and extras, and the installed Triton. All are found without importing them."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..runtime.api.errors import SpecserveError
from ..runtime.backends import BACKENDS

_BUILD = ("tokenizers", "jinja2", "jsonschema", "huggingface_hub", "safetensors", "filelock", "platformdirs")
_MODULES = {
    "build": _BUILD,
    **{name: (*_BUILD, *backend.modules) for name, backend in BACKENDS.items() if backend.modules},
    "openai": ("starlette", "uvicorn", "cryptography"),
    "tls": ("cryptography",),
    "remote": ("obstore", "boto3", "filelock", "platformdirs"),
    "plot": ("matplotlib",),
}
_IMAGE_BINARY = "/opt/tritonserver/bin/tritonserver"

LIBPYTHON = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"


def missing_modules(extra: str) -> list[str]:
    return [module for module in _MODULES[extra] if find_spec(module) is None]


def install_command(extra: str) -> str:
    return f'In a clone of specserve, run: pip install ".[{extra}]"'


def require_extra(extra: str, purpose: str, suggest: str = "") -> None:
    """Raise if the extra is not installed. `suggest` is a larger extra that the user will need next anyway."""
    if missing := missing_modules(extra):
        raise SpecserveError(
            f"{purpose} needs the [{extra}] extra, but this environment lacks {', '.join(missing)}. "
            f"{install_command(suggest or extra)}"
        )


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def tensorrt_llm_version() -> str | None:
    return installed("tensorrt_llm")


def system_triton() -> str | None:
    binary = shutil.which("tritonserver") or shutil.which(_IMAGE_BINARY)
    return binary and os.path.abspath(binary)


def triton_backends(binary: str) -> list[str]:
    homes = (Path(path).resolve().parents[1] / "backends" for path in (binary, _IMAGE_BINARY))
    return sorted({folder.name for home in homes for folder in home.glob("*") if folder.is_dir()})


def embedded_home() -> Path | None:
    """The folder of the Triton in NVIDIA's pytriton wheel."""
    spec = find_spec("pytriton")
    return Path(spec.origin).parent / "tritonserver" if spec and spec.origin else None


def libpython_folder() -> Path | None:
    recorded = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    folders = recorded, recorded / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")
    return next((folder for folder in folders if (folder / LIBPYTHON).exists()), None)
