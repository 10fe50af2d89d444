"""What models take on the GPUs of an engine that speculates by itself. Each engine adds how it lays out its caches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD
from specserve.runtime.api.manifest import Footprint

from ..models.heads import HeadPlan
from ..models.heads.layers import head_layers, stored_head_parameters
from ..models.heads.sizes import head_file_bytes
from ..models.layers import Decoder, Layer
from ..models.memory import CUDA_BYTES, GIB
from ..models.model_plan import ModelPlan
from ..models.plan import Plan
from ..models.sizes import checkpoint_bytes, gpu_bytes_per_weight, sizes_of

_WORKSPACE_BYTES = CUDA_BYTES + GIB  # activations and CUDA graphs, as an estimate


class Caches(NamedTuple):
    """Bytes on one GPU, as `Footprint` has them."""

    per_token: float = 0
    per_request: float = 0
    reserved: float = 0


class Drafter(NamedTuple):
    layers: Sequence[Layer] = ()
    weights: float = 0  # on one GPU
    workspace: float = 0
    files: float = 0


class EngineFootprint(ABC):
    def __init__(self, plan: Plan, step_tokens: int) -> None:
        recipe, target = plan.recipe, plan.target
        self._plan, self._step_tokens, self._ranks = plan, step_tokens, target.spec.ranks
        self._sizes = sizes_of(target.checkpoint, text_only=True)
        self._number_bytes = _number_bytes(target)
        self._kv_bytes = 1 if target.fp8_kv_cache else self._number_bytes
        self._drafted = recipe.speculation.max_draft_tokens if plan.drafter else 0

    @property
    @abstractmethod
    def _sequence_tokens(self) -> int: ...

    @abstractmethod
    def _caches(self, layers: Sequence[Layer], held: Collection[int]) -> Caches:
        """For a GPU that holds the layers with these indices. Those of a drafter follow the target's."""

    def parts(self) -> list[Footprint]:
        """With a pipeline, the figures are those of the stage whose GPUs are fullest."""
        stages = _stages(self._sizes.layers, self._plan.target.spec.pipeline_parallel)
        return max(map(self._on_stage, stages), key=lambda parts: sum(p.fixed + p.kv_per_sequence for p in parts))

    def _on_stage(self, stage: range) -> list[Footprint]:
        plan, layers, gpus = self._plan, self._sizes.stack, self._plan.target.spec.node_gpus
        drafter = self._drafter()
        if stage.stop < len(layers):  # A drafter runs on the last stage.
            drafter, drafting = drafter._replace(weights=0), range(0)
        else:
            drafting = range(len(layers), len(layers) + len(drafter.layers))
        both = self._caches([*layers, *drafter.layers], {*stage, *drafting})
        # The drafter's layers change how the whole cache is laid out, so its part is what they add.
        own = Caches(*map(min, self._caches(layers, stage), both))

        def part(drafts: bool, weights: float, workspace: float, files: float) -> Footprint:
            caches = Caches(*(total - first for total, first in zip(both, own, strict=True))) if drafts else own
            per_token, per_request, reserved = map(math.ceil, caches)
            return Footprint(
                *("draft" if drafts else "target", gpus, weights, workspace, per_token, self._sequence_tokens),
                files=files,
                request_bytes=per_request,
                reserved_bytes=reserved,
            )

        weights = self._target_weights(stage) + plan.adapter_bytes * len(stage) / max(len(layers), 1)
        files = checkpoint_bytes(plan.target.checkpoint) + sum(adapter.file_bytes for adapter in plan.adapters)
        target = part(False, weights, _WORKSPACE_BYTES, files)
        return [target, part(True, *drafter[1:])] if plan.draft or plan.head else [target]

    def _target_weights(self, stage: range) -> float:
        sizes, checkpoint = self._sizes, self._plan.target.checkpoint
        tables = sizes.table_parameters
        if len(stage) < sizes.layers:  # The first stage has the embeddings, and the last has the head.
            table = checkpoint.vocab_size * Decoder(checkpoint).hidden
            tables = table * (stage.start == 0 or stage.stop == sizes.layers)
        return self._weights_of(sizes.stack[stage.start : stage.stop]) + tables * self._number_bytes / self._ranks

    def _weights_of(self, layers: Sequence[Layer]) -> float:
        """On one GPU, for some of the layers in the target's checkpoint. An engine loads an MTP head only to use it."""
        sizes, target = self._sizes, self._plan.target
        counted = sizes.layer_parameters
        if sizes.stored_layer_bytes or sizes.stored_layer_parameters:
            counted += stored_head_parameters(target.checkpoint)
        share = sum(layer.parameters for layer in layers) / max(counted, 1)
        return share * sizes.layer_bytes(gpu_bytes_per_weight(target)) / self._ranks

    def _drafter(self) -> Drafter:
        if draft := self._plan.draft:
            sizes = sizes_of(draft.checkpoint, text_only=True)
            weights = sizes.weight_bytes(gpu_bytes_per_weight(draft), _number_bytes(draft)) / self._ranks
            return Drafter(sizes.stack, weights, files=checkpoint_bytes(draft.checkpoint))
        return self._head(self._plan.head) if self._plan.head else Drafter()

    def _head(self, head: HeadPlan) -> Drafter:
        layers, files = head_layers(head, self._plan.target.checkpoint), head_file_bytes(head)
        if not (outline := head.shape or head.family):
            return Drafter(layers, self._weights_of(layers))
        weights = sum(layer.parameters for layer in layers) / self._ranks
        if shape := head.shape:
            counts = {name: math.prod(size) for name, size in shape.tensors().items()}
            shared = counts[EMBEDDINGS] * (shape.hidden_size == shape.target_hidden_size)
            shared += counts[LM_HEAD] * bool(shape.block_tokens and shape.draft_vocab_size == shape.vocab_size)
            whole = counts["fc.weight"]  # on every rank, as a step's taps are
            weights = (sum(counts.values()) - shared - whole) / self._ranks + whole
        taps = self._step_tokens * len(outline.taps) * outline.target_hidden_size
        return Drafter(layers, weights * self._number_bytes, taps * self._number_bytes, files)


def _number_bytes(model: ModelPlan) -> int:
    return 4 if model.spec.dtype == "float32" else 2


def _stages(layers: int, count: int) -> list[range]:
    """Layers that are left over go to the stages before the last, from the back, as vLLM places them."""
    each, extra = divmod(layers, count)
    lengths = [each + (count - 1 - extra <= stage < count - 1) for stage in range(count)]
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
