"""What models take on the GPUs of an engine that speculates by itself."""

import math

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD
from specserve.runtime.api.manifest import Footprint

from ..models.heads import HeadPlan
from ..models.heads.sizes import head_file_bytes, head_sizes
from ..models.memory import CUDA_BYTES, GIB, in_blocks
from ..models.plan import Plan
from ..models.sizes import checkpoint_bytes, gpu_bytes_per_weight, sizes_of

_WORKSPACE_BYTES = CUDA_BYTES + GIB  # activations and CUDA graphs, as an estimate


def engine_footprint(plan: Plan, step_tokens: int, heads_share_cache: bool = False) -> list[Footprint]:
    target, ranks, parts = plan.target, plan.target.spec.ranks, []
    # With the overlap scheduler, a request holds room for two drafts, and one engine keeps a third in reserve.
    tokens = in_blocks(target.max_seq_len + plan.recipe.speculation.max_draft_tokens * (1 if plan.draft else 3))
    for model in plan.models:
        sizes, files = sizes_of(model.checkpoint), checkpoint_bytes(model.checkpoint)
        in_fp8 = model.fp8_kv_cache or target.spec.kv_cache_quantization == "fp8"
        kv = max(sizes.kv_bytes_per_token(1 if in_fp8 else 2, ranks, latent=True), 1)
        weights = sizes.weight_bytes(gpu_bytes_per_weight(model)) / ranks
        workspace = _WORKSPACE_BYTES if model is target else 0
        parts.append(Footprint(model.role, target.spec.node_gpus, weights, workspace, kv, tokens, files=files))
    return [*parts, _head_footprint(plan.head, plan, parts[0], step_tokens, heads_share_cache)] if plan.head else parts


def _head_footprint(head: HeadPlan, plan: Plan, target: Footprint, step_tokens: int, shares_cache: bool) -> Footprint:
    sizes, ranks, shape = sizes_of(plan.target.checkpoint), plan.target.spec.ranks, head.shape
    layer_kv, workspace = target.kv_per_token // max(sizes.layers, 1), 0
    if shape:
        counts = {name: math.prod(size) for name, size in shape.tensors().items()}
        shared = counts[EMBEDDINGS] * (shape.hidden_size == shape.target_hidden_size)
        shared += counts[LM_HEAD] * (head.method == "dflash")
        weights = 2 * ((sum(counts.values()) - shared - counts["fc.weight"]) / ranks + counts["fc.weight"])
        kv = head_sizes(shape).kv_bytes_per_token(2, ranks)
        workspace = 2 * step_tokens * len(shape.taps) * shape.target_hidden_size  # a step's taps, on every rank
    else:
        is_counted = sizes.stored_layer_bytes or sizes.stored_layer_parameters  # among the target's own tensors
        layer = sizes.layer_bytes(gpu_bytes_per_weight(plan.target)) / max(sizes.layers, 1)
        weights, kv = 0 if is_counted else head.layers * layer / ranks, head.layers * layer_kv
    if head.method == "dflash":  # Beside its paged KV cache, it has a dense one with a spare slot.
        workspace += (plan.recipe.limits.max_batch_size + 1) * target.sequence_tokens * kv
    elif shares_cache:
        kv = max(kv, plan.recipe.speculation.max_draft_tokens * layer_kv)  # 1.2 adds a layer for each drafted token.
    files = head_file_bytes(head)
    return Footprint("draft", target.gpus, weights, workspace, max(kv, 1), target.sequence_tokens, files=files)
