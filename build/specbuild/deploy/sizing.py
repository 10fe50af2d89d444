"""The volume, memory and GPUs that a plan needs, to build and to serve."""

import math
from dataclasses import replace

from specserve.runtime.backends import BACKENDS

from ..models.heads import HeadPlan
from ..models.heads.sizes import head_sizes, own_parameters
from ..models.plan import ModelPlan, Plan
from ..models.sizes import gpu_bytes_per_weight, sizes_of
from ..recipe.quantization import SCHEMES
from .needs import DISK_MARGIN, Needs, Resources, gpus_for, pod_memory
from .quantities import GIB

_GENERATIONS = 2  # An upgrade is built beside the repository that is being served.
_CALIBRATION_SHARE = 0.85  # of a GPU, for the weights; the rest is for activations


def needs_of_plan(plan: Plan, gpu_memory_gib: float) -> Needs:
    recipe, backend = plan.recipe, BACKENDS[plan.recipe.backend]
    gpus = gpus_for(recipe, [model.spec for model in (plan.models if backend.draft_has_own_gpus else [plan.target])])
    head_stored, head_held = _head_bytes(plan, plan.head, on_cpu=not gpus) if plan.head else (0, 0)
    held = head_held + sum(_held(plan, model) for model in plan.models)
    disk = _GENERATIONS * DISK_MARGIN * (head_stored + sum(_on_disk(plan, model) for model in plan.models))
    server = Resources(gpus, pod_memory(held, recipe.instances, gpus))
    if not backend.builds_on_gpu:
        return Needs(server, Resources(0, server.memory), disk)
    # A converter holds the whole checkpoint, and calibration spreads it over all the GPUs that it can see.
    calibrated = max(map(_stored, calibrated_models(plan)), default=0)
    build_gpus = max(gpus, math.ceil(calibrated / (_CALIBRATION_SHARE * gpu_memory_gib * GIB)))
    largest = max(held, *map(_stored, plan.models))
    return Needs(server, Resources(build_gpus, pod_memory(largest, recipe.instances, build_gpus)), disk)


def calibrated_models(plan: Plan) -> list[ModelPlan]:
    models = plan.models if BACKENDS[plan.recipe.backend].builds_on_gpu else []
    return [m for m in models if not m.checkpoint.quantization and SCHEMES[m.quantization].calibrated]


def _stored(model: ModelPlan) -> float:
    """The bytes of its checkpoint. The config tells them where the files do not."""
    checkpoint = model.checkpoint
    wide = 4 if checkpoint.dtype == "float32" else 2
    each = checkpoint.quantization.bits / 8 if checkpoint.quantization else wide
    return max(checkpoint.stored_size.bytes or 0, sizes_of(checkpoint).weight_bytes(each, wide))


def _built(plan: Plan, model: ModelPlan) -> float:
    """The bytes of its files in the repository."""
    is_converted = BACKENDS[plan.recipe.backend].builds_engines and model.quantization in SCHEMES
    if not is_converted or model.quantization == "none":
        return _stored(model)
    # Each rank's engine has its own copy of the embeddings.
    return sizes_of(model.checkpoint).weight_bytes(gpu_bytes_per_weight(model), 1 + model.spec.ranks)


def _on_disk(plan: Plan, model: ModelPlan) -> float:
    """The repository's files are hard links into the cache, and those of an unconverted hub model into the hub's."""
    backend = BACKENDS[plan.recipe.backend]
    if not backend.builds_engines:
        return _stored(model)
    copies = 2 if backend.builds_on_gpu else 1  # The converted checkpoint stays in the cache beside its engine.
    return (0 if model.spec.is_local else _stored(model)) + copies * _built(plan, model)


def _held(plan: Plan, model: ModelPlan) -> float:
    """The bytes that it takes of the host's memory, with full KV caches if it runs there."""
    backend, sizes = BACKENDS[plan.recipe.backend], sizes_of(model.checkpoint)
    if gpus_for(plan.recipe, [model.spec]):
        return _built(plan, model)
    tokens = plan.recipe.limits.max_batch_size * model.max_seq_len
    if backend.builds_engines:
        return _built(plan, model) + tokens * sizes.kv_bytes_per_token(2)
    each = 4 if model.spec.dtype in ("auto", "float32") else 2
    return replace(sizes, stored_layer_bytes=None).weight_bytes(each, each) + tokens * sizes.kv_bytes_per_token(each)


def _head_bytes(plan: Plan, head: HeadPlan, on_cpu: bool) -> tuple[float, float]:
    """On disk, and in the host's memory. An MTP head is counted with the target."""
    if not head.shape:
        return 0, 0
    parameters = own_parameters(head, plan.target.spec.ranks > 1)
    stored = head.checkpoint.stored_size.bytes or 2 * parameters
    cache = head_sizes(head.shape).kv_bytes_per_token(4) * plan.recipe.limits.max_batch_size * head.max_seq_len
    return stored, 4 * parameters + cache if on_cpu else stored
