"""How TensorRT-LLM's LLM API lays out its caches.

We give it no attention windows, so each attention layer keeps every token. It allocates the recurrent states of a full
batch as it starts, apart from the pool of keys and values.
"""

from collections.abc import Collection, Sequence

from specserve.runtime.backends.llmapi.releases import Release

from ...models.heads import HeadPlan
from ...models.layers import Layer
from ...models.memory import in_blocks
from ...models.plan import Plan
from ...models.sizes import gpu_bytes_per_weight, sizes_of
from ..footprint import Caches, Drafter, EngineFootprint

_DROP_TOWERS = ("Mistral3", "Qwen3VL", "Qwen3_5")  # the architectures that obey disable_mm_encoder


class LlmApiFootprint(EngineFootprint):
    def __init__(self, plan: Plan, step_tokens: int, release: Release) -> None:
        super().__init__(plan, step_tokens)
        self._features = release.features

    @property
    def _sequence_tokens(self) -> int:
        # With the overlap scheduler, a request holds room for two drafts, and one engine keeps a third in reserve.
        return in_blocks(self._plan.target.max_seq_len + self._drafted * (1 if self._plan.draft else 3))

    def _target_weights(self, stage: range) -> float:
        """Most models load their towers for images and sound even to serve text, and some do not split them."""
        target = self._plan.target
        if "disable_mm_encoder" in self._features and target.checkpoint.architecture.startswith(_DROP_TOWERS):
            return super()._target_weights(stage)
        each = gpu_bytes_per_weight(target)
        towers = sizes_of(target.checkpoint).layer_bytes(each) - self._sizes.layer_bytes(each)
        return super()._target_weights(stage) + towers

    def _caches(self, layers: Sequence[Layer], held: Collection[int]) -> Caches:
        mine = [layers[index] for index in held]
        state = sum(layer.state.bytes(self._number_bytes, self._ranks) for layer in mine if layer.state)
        # To undo rejected drafts, it saves the state after each token that a step verifies.
        copies = 1 + (self._drafted + 1 if self._drafted else 0)
        return Caches(self._token_bytes(mine), reserved=self._plan.recipe.limits.max_batch_size * copies * state)

    def _head(self, head: HeadPlan) -> Drafter:
        drafter = super()._head(head)
        if head.block_tokens:  # Beside its paged KV cache, it has a dense one with a spare slot.
            tokens = (self._plan.recipe.limits.max_batch_size + 1) * self._sequence_tokens
            return drafter._replace(workspace=drafter.workspace + tokens * self._token_bytes(drafter.layers))
        if "own_cache" in self._features:
            return drafter
        # 1.2 adds a layer to the target's cache for each drafted token.
        added = [layer for layer in self._sizes.stack if layer.rows][-1:] * self._drafted
        return drafter._replace(layers=max(drafter.layers, added, key=self._token_bytes))

    def _token_bytes(self, layers: Sequence[Layer]) -> float:
        """DeepSeek V4's windows are part of its own cache, which always applies them, and are too small to count."""
        rows = [each for layer in layers for each in layer.rows if not (each.window and each.number_bytes)]
        return sum(each.token_bytes(self._kv_bytes, self._ranks) for each in rows)
