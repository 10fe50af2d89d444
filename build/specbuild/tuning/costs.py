"""What a round costs: as the user gives it, or estimated from a GPU's data sheet."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.backends import BACKENDS
from specserve.runtime.speculation.budget import CONTEXT_SECONDS, HOST_SECONDS, Drafting, StepBudget, round_seconds

from ..backends.tensorrt.settings import EngineSettings
from ..backends.torch.builder import fast_obstacle
from ..models.heads import HeadPlan
from ..models.heads.layers import head_layers
from ..models.heads.sizes import head_sizes
from ..models.layers import Decoder
from ..models.plan import ModelPlan, Plan
from ..models.sizes import Sizes, gpu_bytes_per_weight, sizes_of

LOADS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_WHOLE_ROUND_SECONDS = 0.3e-3  # on the host, where both models are on the torch backend's fast runner


@dataclass(frozen=True)
class StepCost:
    """Seconds for one forward pass: a curve in its rows, and more for each further request's KV cache."""

    rows: Sequence[int]
    seconds: Sequence[float]
    per_request: float = 0.0

    def __call__(self, requests: float = 1, rows_each: int = 1) -> float:
        rows = requests * rows_each
        slope = max(0.0, (self.seconds[-1] - self.seconds[-2]) / (self.rows[-1] - self.rows[-2]))
        curve = float(np.interp(rows, self.rows, self.seconds)) + slope * max(0, rows - self.rows[-1])
        return curve + self.per_request * (requests - 1)


@dataclass(frozen=True)
class Costs:
    target: StepCost
    draft: StepCost | None  # None where proposals are free
    overhead: float = 0.0  # of a round with a proposal, outside the engines
    block_tokens: int | None = None  # how many tokens one step of the draft gives, if it is a head that drafts blocks

    def round(self, drafted: int, requests: int = 1) -> float:
        steps = min(drafted, 1) if self.block_tokens else drafted
        drafting = steps * self.draft(requests, self.block_tokens or 1) if self.draft else 0.0
        return self.target(requests, drafted + 1) + drafting + (self.overhead if drafted else 0.0)


@dataclass(frozen=True, kw_only=True)
class EngineCosts(Costs):
    """On TensorRT-LLM's engines, where a round is two calls, and requests take turns at them."""

    context: float  # the tokens in a sequence
    target_budget: StepBudget
    draft_budget: StepBudget | None

    def round(self, drafted: int, requests: int = 1) -> float:
        if not drafted:
            return self.target(requests)
        length = self.context + drafted
        group = self.target_budget.turns(requests, length).group
        draft = Drafting(self.draft_budget, self.draft(group), drafted) if self.draft and self.draft_budget else None
        return round_seconds(self.target_budget, requests, length, self.target(group, drafted + 1), draft)

    def limits(self, requests: int) -> Iterator[str]:
        """What in the recipe would cut the gain for so many requests at once."""
        target, draft = self.target_budget, self.draft_budget
        if requests > 1 and draft and not target.gpus.isdisjoint(draft.gpus):
            yield (
                "The draft shares a GPU with the target, and a GPU runs one engine at a time, so most of the gain "
                "goes with the second request. To keep it under load, give the draft its own GPU with draft.gpus."
            )
        if target.turns(requests, self.context).steps > 2:
            yield (
                f"At {self.context:.0f} tokens each, only {target.fitting(self.context)} of {requests} requests are "
                f"verified in a step of {target.tokens} tokens. To verify more, raise limits.max_num_tokens."
            )


def given_step(seconds: float, per_row: float = 0.0) -> StepCost:
    return StepCost((1, 2), (seconds, seconds + per_row))


@dataclass(frozen=True)
class _Assumptions:
    bandwidth: float  # the share of the data sheet's figure that kernels reach
    arithmetic: float
    layer_seconds: float  # launches and all-reduces, which matter most to a small draft
    round_seconds: float  # on the host, between the two models
    eager_layer_seconds: float  # Python's time to launch a layer of an uncompiled transformers model


# The first is the likeliest. The second favours speculation and the third does not, and they set the range.
_OUTLOOKS = (
    _Assumptions(0.75, 0.5, 40e-6, 3e-3, 400e-6),
    _Assumptions(0.65, 0.65, 15e-6, 1e-3, 200e-6),
    _Assumptions(0.85, 0.35, 100e-6, 6e-3, 700e-6),
)


@dataclass(frozen=True)
class _EngineAssumptions:
    bandwidth: float
    arithmetic: float
    layer_seconds: float
    graph_layer_seconds: float  # in a draft, which has CUDA graphs
    context_seconds: float
    host_seconds: float  # for each call


_ENGINE_OUTLOOKS = (
    _EngineAssumptions(0.85, 0.5, 18e-6, 10e-6, CONTEXT_SECONDS, HOST_SECONDS),
    _EngineAssumptions(0.75, 0.65, 10e-6, 5e-6, 0.7e-3, 0.75e-3),
    _EngineAssumptions(0.9, 0.35, 40e-6, 30e-6, 2e-3, 2e-3),
)


def estimated_costs(plan: Plan, draft: ModelPlan | HeadPlan | None, gpu: Gpu, context: float) -> list[Costs]:
    """For the plan's target on its backend, with this draft."""
    target, backend = plan.target, BACKENDS[plan.recipe.backend]
    on_torch = backend.loads_with_transformers
    if isinstance(draft, HeadPlan):
        return [_with_head(target, draft, gpu, context, outlook, on_torch) for outlook in _OUTLOOKS]
    if backend.builds_on_gpu:
        return [_on_engines(plan, draft, gpu, context, outlook) for outlook in _ENGINE_OUTLOOKS]
    whole_rounds = on_torch and not any(fast_obstacle(model, gpu) for model in (target, draft) if model)
    return [
        Costs(
            _roofline(target, gpu, context, outlook, on_torch),
            _roofline(draft, gpu, context, outlook, on_torch) if draft else None,
            _WHOLE_ROUND_SECONDS if whole_rounds else outlook.round_seconds,
        )
        for outlook in _OUTLOOKS
    ]


def _on_engines(plan: Plan, draft: ModelPlan | None, gpu: Gpu, context: float, outlook: _EngineAssumptions) -> Costs:
    def budget(model: ModelPlan) -> StepBudget:
        engine = EngineSettings(plan, model)
        return StepBudget(engine.max_num_tokens, frozenset(engine.gpus), outlook.context_seconds, outlook.host_seconds)

    plain = _Assumptions(outlook.bandwidth, outlook.arithmetic, outlook.layer_seconds, 0, 0)
    with_graphs = replace(plain, layer_seconds=outlook.graph_layer_seconds)
    return EngineCosts(
        _roofline(plan.target, gpu, context, plain, on_torch=False),
        _roofline(draft, gpu, context, with_graphs, on_torch=False) if draft else None,
        context=context,
        target_budget=budget(plan.target),
        draft_budget=budget(draft) if draft else None,
    )


def _with_head(
    target: ModelPlan, head: HeadPlan, gpu: Gpu, context: float, outlook: _Assumptions, on_torch: bool
) -> Costs:
    """On torch a head is launched from Python, and the rest of its step costs about as much as one more layer."""
    sizes, ranks = _step_sizes(head, target), 1 if on_torch else target.spec.ranks
    floor = (sizes.layers + 1) * outlook.eager_layer_seconds if on_torch else 0.0
    each = 2 if head.has_files else gpu_bytes_per_weight(target)
    step = _step_cost(sizes, each, _cache_bytes(sizes, context, 2, ranks), ranks, floor, gpu, outlook)
    return Costs(_roofline(target, gpu, context, outlook, on_torch), step, _WHOLE_ROUND_SECONDS, head.block_tokens)


def _step_sizes(head: HeadPlan, target: ModelPlan) -> Sizes:
    """What one step of the head runs through."""
    if head.shape:
        return head_sizes(head.shape)
    layers, decoder = head_layers(head, target.checkpoint), Decoder(target.checkpoint)
    if not (head.family or head.block_tokens):  # Of several MTP layers, each drafts one token.
        layers = layers[: len(layers) // max(head.layers, 1)]
    # An assistant's own LM head is counted among its layers. The other heads use the target's.
    table = 0 if head.family and not head.family.taps else target.checkpoint.vocab_size * decoder.hidden
    parameters, routed = sum(layer.parameters for layer in layers), sum(layer.routed for layer in layers)
    return Sizes(len(layers), 1, 1, 0, parameters, table, decoder.experts, routed, own_layers=layers)


def _roofline(model: ModelPlan, gpu: Gpu, context: float, outlook: _Assumptions, on_torch: bool) -> StepCost:
    sizes = sizes_of(model.checkpoint, text_only=True)
    # A step reads only one row of each layer's own embeddings.
    sizes = replace(sizes, table_parameters=sizes.table_parameters - Decoder(model.checkpoint).layer_embeddings)
    ranks = 1 if on_torch else model.spec.ranks  # split by layers, GPUs take turns
    is_eager = on_torch and not model.spec.compile and fast_obstacle(model, gpu)
    floor = sizes.layers * outlook.eager_layer_seconds if is_eager else 0.0
    kv_bytes = _cache_bytes(sizes, context, 1 if model.fp8_kv_cache else 2, ranks)
    return _step_cost(sizes, gpu_bytes_per_weight(model), kv_bytes, ranks, floor, gpu, outlook)


def _cache_bytes(sizes: Sizes, context: float, each: int, ranks: int) -> float:
    """What all ranks together read of one request's KV cache. A cache that they cannot divide is read by each."""
    caches = [rows for layer in sizes.stack for rows in layer.rows]
    return ranks * sum(min(context, rows.window or context) * rows.token_bytes(each, ranks) for rows in caches)


def _step_cost(
    sizes: Sizes, bytes_per_weight: float, kv_bytes: float, ranks: int, floor: float, gpu: Gpu, outlook: _Assumptions
) -> StepCost:
    """A pass reads every weight that it uses once, until arithmetic takes longer than that.

    In a mixture of experts each further row activates more experts, so verifying a draft is not nearly free. A
    recurrent layer reads its state once for a request, and writes it for every row, so that any draft can be undone.
    """
    bytes_per_second = ranks * gpu.gb_per_second * 1e9 * outlook.bandwidth
    layer_bytes, table_bytes = sizes.layer_bytes(bytes_per_weight), 2 * sizes.table_parameters
    state_bytes = sum(layer.state.bytes(2) for layer in sizes.stack if layer.state)
    active = sizes.layer_parameters * sizes.share_touched(1) + sizes.table_parameters
    per_row = 2 * active / (ranks * gpu.teraflops * 1e12 * outlook.arithmetic)
    per_request = (kv_bytes + state_bytes) / bytes_per_second
    fixed = per_request + sizes.layers * outlook.layer_seconds

    def seconds(count: int) -> float:
        moving = (layer_bytes * sizes.share_touched(count) + table_bytes + count * state_bytes) / bytes_per_second
        return max(floor, fixed + math.hypot(moving, count * per_row))

    rows = [*range(1, 16), *(2**doubling for doubling in range(4, 14))]
    return StepCost(rows, [seconds(count) for count in rows], per_request)
