"""GPUs by name, for planning on a machine that has none."""

import re

from specserve.gpus import Gpu

# Memory as nvidia-smi reports it, rounded down.
KNOWN_GPUS = [
    Gpu("T4", 15, 75),
    Gpu("A10", 22, 86),
    Gpu("A10G", 22, 86),
    Gpu("A40", 44, 86),
    Gpu("A100-40GB", 40, 80),
    Gpu("A100-80GB", 80, 80),
    Gpu("L4", 22, 89),
    Gpu("L40S", 44, 89),
    Gpu("H100", 79, 90),
    Gpu("H100-NVL", 93, 90),
    Gpu("H200", 140, 90),
    Gpu("B200", 178, 100),
    Gpu("RTX-3090", 24, 86),
    Gpu("RTX-4090", 23, 89),
    Gpu("RTX-5090", 31, 120),
    Gpu("RTX-A6000", 47, 86),
]


def gpu_named(name: str) -> Gpu | None:
    """Takes our names in any case, and nvidia-smi's, such as "NVIDIA A100-SXM4-80GB"."""
    words = _words(name)
    fitting = [gpu for gpu in KNOWN_GPUS if _words(gpu.name) <= words]
    return max(fitting, key=lambda gpu: len(gpu.name), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx(?=\w)", "rtx ", name.lower())))
