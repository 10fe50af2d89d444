"""GPUs by name, and the GPUs and TensorRT-LLM release of this machine, found without loading either."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

TARGETED_RELEASE = "1.2.1"

# The newest of NVIDIA's Triton images for each TensorRT-LLM release.
_IMAGE_TAGS = {"1.2.1": "26.07", "1.2.0": "26.03", "1.1.0": "26.02", "1.0.0": "25.10", "0.21.0": "25.08"}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    sm: int  # compute capability 8.9 is 89
    # From the data sheet, for estimates. Unknown for a GPU as nvidia-smi lists it.
    gb_per_second: float = 0
    teraflops: float = 0  # dense, in 16 bits


# For planning on a machine without them. Memory as nvidia-smi reports it, rounded down.
KNOWN_GPUS = [
    Gpu("T4", 15, 75, 320, 65),
    Gpu("A10", 22, 86, 600, 125),
    Gpu("A10G", 22, 86, 600, 70),
    Gpu("A40", 44, 86, 696, 150),
    Gpu("A100-40GB", 40, 80, 1555, 312),
    Gpu("A100-80GB", 80, 80, 2039, 312),
    Gpu("L4", 22, 89, 300, 121),
    Gpu("L40S", 44, 89, 864, 362),
    Gpu("H100", 79, 90, 3350, 989),
    Gpu("H100-NVL", 93, 90, 3900, 835),
    Gpu("H200", 140, 90, 4800, 989),
    Gpu("B200", 178, 100, 8000, 2250),
    Gpu("RTX-3090", 24, 86, 936, 71),
    Gpu("RTX-4090", 23, 89, 1008, 165),
    Gpu("RTX-5090", 31, 120, 1792, 209),
    Gpu("RTX-A6000", 47, 86, 768, 155),
]


def gpu_named(name: str) -> Gpu | None:
    """Takes our names in any case, and nvidia-smi's, such as "NVIDIA A100-SXM4-80GB"."""
    words = _words(name)
    fitting = [gpu for gpu in KNOWN_GPUS if _words(gpu.name) <= words]
    return max(fitting, key=lambda gpu: len(gpu.name), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx(?=\w)", "rtx ", name.lower())))


def visible_gpus() -> list[Gpu]:
    """In the order that CUDA numbers them under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"(?m)^(\d+), (\S+), (.+), (\d+), (\d+)\.(\d+)\s*$", output)
    gpus = {
        (index, uuid): Gpu(name, int(mib) / 1024, int(major + minor)) for index, uuid, name, mib, major, minor in rows
    }
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(gpus.values())
    visible = []
    for wanted in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        found = [gpu for (index, uuid), gpu in gpus.items() if wanted and (wanted == index or uuid.startswith(wanted))]
        if not found:  # CUDA ignores everything after an entry that it does not know
            break
        visible.append(found[0])
    return visible


def device_names(numbers: Sequence[int]) -> str:
    """The CUDA_VISIBLE_DEVICES under which a child sees only these of our GPUs."""
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return ",".join(names[number] if number < len(names) else str(number) for number in numbers)


def tensorrt_llm_version() -> str | None:
    try:
        return metadata.version("tensorrt_llm")
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> tuple[int, ...]:
    """1.3.0rc2 is (1, 3)."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def has_engines(version: str) -> bool:
    return (1, 0) <= release_of(version) < (1, 3)


def has_llm_api(version: str) -> bool:
    """Whether the release is one that the llmapi backend is written for."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3]) >= (1, 2, 1)


def image_for(version: str = TARGETED_RELEASE) -> str:
    tag = _IMAGE_TAGS.get(version)
    return f"nvcr.io/nvidia/tritonserver:{tag}-trtllm-python-py3" if tag else f"an image with TensorRT-LLM {version}"
