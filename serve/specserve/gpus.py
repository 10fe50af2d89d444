"""The GPUs and the TensorRT-LLM release of this machine, found without loading CUDA or TensorRT-LLM."""

from importlib import metadata

from packaging.version import InvalidVersion, Version

from .devices import device_names, visible_gpus
from .gpu_models import KNOWN_GPUS, Gpu, gpu_named, is_called, nearest_gpu

__all__ = [
    "KNOWN_GPUS",
    "TARGETED_RELEASE",
    "Gpu",
    "device_names",
    "gpu_named",
    "has_engines",
    "has_llm_api",
    "image_for",
    "installed",
    "is_called",
    "nearest_gpu",
    "release_of",
    "tensorrt_llm_version",
    "visible_gpus",
]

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
