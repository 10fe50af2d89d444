"""What the pods must request. The memory is an estimate, so it is never made a limit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from specserve.runtime.api.manifest import EngineEntry, Manifest
from specserve.runtime.backends import BACKENDS, backend_named

from ..recipe import ModelSpec, Recipe
from .quantities import GIB, MIB

DISK_MARGIN = 1.1

_SHM_EACH, _SHM_NCCL = 256 * MIB, GIB
_SERVER, _INSTANCE = GIB, GIB // 2  # Triton with its launcher, and one Python process
_HOST_FOR_GPU = 4 * GIB  # CUDA's libraries and pinned buffers in the process of one rank
_SCRATCH = 2 * GIB  # for logs and compiled kernels


@dataclass(frozen=True)
class Resources:
    """Those of one container."""

    gpus: int
    memory: float | None = None  # in bytes, if it is known


@dataclass(frozen=True)
class Needs:
    server: Resources
    build: Resources = Resources(0)
    disk: float | None = None  # the bytes of the shared volume, or of each pod's copy of a pushed repository


@dataclass(frozen=True)
class _Placement:
    """The settings that a manifest may have for a model that runs in process."""

    device: str = "auto"
    gpus: list[int] | None = None
    dtype: str = "auto"


def shared_memory(instances: int, gpus: int) -> int:
    """Each instance, and each engine call that it makes, passes its tensors through /dev/shm."""
    return _SHM_EACH * (1 + instances) + _SHM_NCCL * (gpus > 1)


def pod_memory(models: float, instances: int, gpus: int) -> float:
    """`models` is what they take of the host's memory. Weights pass through it on their way to a GPU."""
    return models + _SERVER + _INSTANCE * instances + _HOST_FOR_GPU * gpus + shared_memory(instances, gpus)


def gpus_for(recipe: Recipe, specs: Iterable[ModelSpec | None]) -> int:
    used = [max(spec.gpus or [spec.ranks - 1]) + 1 for spec in specs if spec and spec.device != "cpu"]
    return 0 if BACKENDS[recipe.backend].device == "cpu" else max(used, default=0)


def needs_of_recipe(recipe: Recipe) -> Needs:
    """All that can be told without its checkpoints."""
    backend = BACKENDS[recipe.backend]
    gpus = gpus_for(recipe, [recipe.target, recipe.draft if backend.draft_has_own_gpus else None])
    return Needs(Resources(gpus), Resources(gpus if backend.builds_on_gpu else 0))


def needs_of_manifest(manifest: Manifest) -> Needs:
    backend = backend_named(manifest.backend)
    placements = [(entry, entry.settings_as(_Placement)) for entry in manifest.engines]
    on_cpu = [(entry, place) for entry, place in placements if backend.device == "cpu" or place.device == "cpu"]
    placed = [gpu for entry, place in placements if (entry, place) not in on_cpu for gpu in place.gpus or [0]]
    gpus = max(manifest.gpus or placed, default=-1) + 1
    held = size = float(sum(record["size"] for record in manifest.files.values()))
    for entry, place in on_cpu:
        weights = _bytes_of(entry, manifest)
        # A checkpoint's own 16-bit weights are widened to 32 bits there.
        widening = 1 if backend.builds_engines or place.dtype in ("float16", "bfloat16") else 2
        # A manifest has no shapes. The KV cache of a token is near twice the square root of a model's size.
        cache = 2 * math.sqrt(weights) * entry.max_seq_len * manifest.max_batch_size
        held += (weights + cache) * widening - weights
    return Needs(Resources(gpus, pod_memory(held, manifest.instances, gpus)), disk=size * DISK_MARGIN + _SCRATCH)


def _bytes_of(entry: EngineEntry, manifest: Manifest) -> int:
    return sum(record["size"] for name, record in manifest.files.items() if name.startswith(f"{entry.path}/"))
