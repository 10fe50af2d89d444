"""The installed extras and TensorRT-LLM release, found without importing them."""

from importlib import metadata
from importlib.util import find_spec

from packaging.version import InvalidVersion, Version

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


def missing_modules(extra: str) -> list[str]:
    return [module for module in _MODULES[extra] if find_spec(module) is None]


def install_command(extra: str) -> str:
    return f'In a clone of specserve, run: pip install ".[{extra}]"'


def require_extra(extra: str, purpose: str, suggest: str = "") -> None:
    """`suggest` is a larger extra that the user will need next anyway."""
    if missing := missing_modules(extra):
        raise SpecserveError(
            f"{purpose} needs the [{extra}] extra, but this environment lacks {', '.join(missing)}. "
            f"{install_command(suggest or extra)}"
        )


TARGETED_RELEASE = "1.2.1"

# The newest of NVIDIA's Triton images for each TensorRT-LLM release.
_IMAGE_TAGS = {"1.2.1": "26.07", "1.2.0": "26.03", "1.1.0": "26.02", "1.0.0": "25.10", "0.21.0": "25.08"}


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def tensorrt_llm_version() -> str | None:
    return installed("tensorrt_llm")


def release_of(version: str, parts: int = 2) -> tuple[int, ...]:
    """1.3.0rc2 is (1, 3). Text that is no version comes before every release."""
    try:
        return Version(version).release[:parts]
    except InvalidVersion:
        return ()


def has_engines(version: str) -> bool:
    return (1, 0) <= release_of(version) < (1, 3)


def has_llm_api(version: str) -> bool:
    """Whether the release is one that the llmapi backend is written for."""
    return release_of(version, parts=3) >= (1, 2, 1)


def image_for(version: str = TARGETED_RELEASE) -> str:
    tag = _IMAGE_TAGS.get(version)
    return f"nvcr.io/nvidia/tritonserver:{tag}-trtllm-python-py3" if tag else f"an image with TensorRT-LLM {version}"
