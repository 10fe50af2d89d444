"""What a head adds to the LLM API's memory plan."""

import math
from dataclasses import replace

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD
from specserve.runtime.backends.llmapi.releases import TARGETED

from ...models.heads import HeadPlan
from ...models.heads.sizes import head_sizes
from ...models.memory import Footprint
from ...models.plan import Plan
from ...models.sizes import gpu_bytes_per_weight, sizes_of
from .heads import release_here


def head_footprint(head: HeadPlan, plan: Plan, target: Footprint, step_tokens: int) -> Footprint:
    sizes, ranks, shape = sizes_of(plan.target.checkpoint), len(target.gpus), head.shape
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
    if head.method == "dflash":  # Beside its paged cache, it has a dense one with a slot to spare.
        workspace += (plan.recipe.limits.max_batch_size + 1) * target.sequence_tokens * kv
    elif "own_cache" not in (release_here() or TARGETED).features:
        kv = max(kv, plan.recipe.speculation.max_draft_tokens * layer_kv)  # 1.2 adds a layer for each drafted token.
    return replace(target, role="draft", weights=weights, workspace=workspace, kv_per_token=max(kv, 1))
