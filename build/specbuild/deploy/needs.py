"""What the pods must request. The memory is an estimate, so it is never made a limit."""

from collections.abc import Sequence
from dataclasses import dataclass

from specserve.runtime.api.manifest import Footprint, Manifest, gpus_of
from specserve.runtime.backends import BACKENDS, backend_named

from ..migrations.manifest import with_footprint
from ..models.memory import host_bytes
from ..recipe import Recipe
from .cluster import GIB, MIB, USUAL_CPUS

DISK_MARGIN = 1.1

_SHM_EACH, _SHM_NCCL = 256 * MIB, GIB
_SERVER, _INSTANCE = GIB, GIB // 2  # Triton with its launcher, and one Python process
_HOST_FOR_GPU = 4 * GIB  # CUDA's libraries and pinned buffers in the process of one rank
_SCRATCH = 2 * GIB  # for logs and compiled kernels


@dataclass(frozen=True)
class Resources:
    """What one container requests."""

    gpus: int
    memory: float | None = None  # in bytes, if it is known
    busy_cores: int = 0  # without the gateway's
    files: float = 0  # the bytes that it reads before it is ready

    def cpus(self, has_gateway: bool) -> int:
        return max(USUAL_CPUS, self.busy_cores + has_gateway)


@dataclass(frozen=True)
class Needs:
    server: Resources
    build: Resources = Resources(0)
    disk: float | None = None  # the bytes of the shared volume, or of each pod's copy of a pushed repository


def shared_memory(instances: int, gpus: int, nodes: int = 1) -> int:
    """Each instance, and each engine call that it makes, passes its tensors through /dev/shm.

    So do the ranks of a model on several GPUs. vLLM gives each a queue of 240 MiB, and refuses to start without room.
    """
    return _SHM_EACH * (1 + instances) + (_SHM_NCCL + _SHM_EACH * gpus) * (gpus * nodes > 1)


def pod_memory(models: float, instances: int, gpus: int, nodes: int = 1) -> float:
    """`models` is the bytes that the models take of the host's memory."""
    return models + _SERVER + _INSTANCE * instances + _HOST_FOR_GPU * gpus + shared_memory(instances, gpus, nodes)


def server_resources(
    backend: str, footprint: Sequence[Footprint], max_batch_size: int, instances: int, nodes: int
) -> Resources:
    """Models on the CPU get KV caches for a full batch of full-length requests, which is all that a server takes."""
    on_cpu, gpus = [part for part in footprint if not part.gpus], max(gpus_of(footprint), default=-1) + 1
    held = sum(host_bytes(on_cpu, max_batch_size).values()) if on_cpu else 0
    held += sum(part.files for part in footprint if part.gpus) / nodes  # Weights pass through the host to its GPUs.
    cores = backend_named(backend).busy_cores([len(part.gpus) for part in footprint], instances)
    return Resources(gpus, pod_memory(held, instances, gpus, nodes), cores, sum(part.files for part in footprint))


def needs_of_recipe(recipe: Recipe) -> Needs:
    """The GPUs and cores that a recipe needs, which is all that can be told without its checkpoints."""
    backend, specs = BACKENDS[recipe.backend], [spec for spec in (recipe.target, recipe.draft) if spec]
    used = [max(spec.node_gpus) + 1 for spec in specs if spec.device != "cpu"]
    gpus = 0 if backend.device == "cpu" else max(used, default=0)
    cores = backend.busy_cores([len(spec.node_gpus) for spec in specs], recipe.instances)
    return Needs(Resources(gpus, busy_cores=cores), Resources(gpus if backend.builds_on_gpu else 0))


def needs_of_manifest(manifest: Manifest) -> Needs:
    footprint = with_footprint(manifest).footprint
    server = server_resources(manifest.backend, footprint, manifest.max_batch_size, manifest.instances, manifest.nodes)
    return Needs(server, disk=sum(record["size"] for record in manifest.files.values()) * DISK_MARGIN + _SCRATCH)
