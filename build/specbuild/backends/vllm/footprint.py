"""How vLLM lays out its caches.

All layers take their blocks from one pool. Layers that keep the same tokens form groups of one size, and a block has a
page for each layer of a group. So a recurrent state costs a whole block, and a group that is short of layers is padded.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...models.layers import Layer
from ..footprint import Caches, EngineFootprint

_BLOCK_TOKENS = 16
_PACKED_BLOCK_TOKENS = 256  # for DeepSeek V4
# With prefix caching a request holds its last state and its next, and one more that a prefill saves for later requests.
_STATES = 3


class _Kind(NamedTuple):
    """What the layers of a group have in common."""

    block_tokens: int  # 0 for recurrent states
    window: int | None = None


class _Cache(NamedTuple):
    layer: int
    kind: _Kind
    page: float  # in bytes


class VllmFootprint(EngineFootprint):
    @property
    def _sequence_tokens(self) -> int:
        return self._plan.target.max_seq_len

    def _caches(self, layers: Sequence[Layer], held: Collection[int]) -> Caches:
        caches = self._paged(layers)
        # DeepSeek V4's pages differ in size, and vLLM packs them into blocks without much padding.
        groups = [[cache] for cache in caches] if _is_compressed(layers) else _groups(caches)
        sizes = [sum(cache.page for cache in group if cache.layer in held) for group in groups]
        blocks = sizes if _is_compressed(layers) else [max(sizes, default=0)] * len(groups)
        each = [
            [block * count for count in self._blocks(group[0].kind)]
            for group, block in zip(groups, blocks, strict=True)
        ]
        return Caches(*map(sum, zip(*each, strict=True)))

    def _blocks(self, kind: _Kind) -> Caches:
        """The blocks that one group takes."""
        if not kind.block_tokens:
            return Caches(per_request=_STATES + self._drafted)
        length = self._sequence_tokens
        if not kind.window:
            return Caches(1 / kind.block_tokens, -length % kind.block_tokens / kind.block_tokens)

        def holding(tokens: int) -> int:
            return math.ceil(min(kind.window - 1 + tokens, length) / kind.block_tokens) + 1

        # Blocks leave a window only after their step, and a step is scheduled ahead of those in the pipeline's stages.
        in_flight = (self._plan.target.spec.pipeline_parallel + 1) * self._step_tokens
        steady = holding(min(self._drafted + 1, in_flight))
        return Caches(0, steady, holding(in_flight) - steady)

    def _paged(self, layers: Sequence[Layer]) -> list[_Cache]:
        """Each layer's caches. Where they are of several kinds, blocks grow until all their pages have one size."""
        rows = [
            (n, each, each.token_bytes(self._kv_bytes, self._ranks)) for n, x in enumerate(layers) for each in x.rows
        ]
        states = {
            n: layer.state.bytes(self._number_bytes, self._ranks, further_inputs=self._drafted)
            for n, layer in enumerate(layers)
            if layer.state
        }
        if _is_compressed(layers):
            tokens = [min(_PACKED_BLOCK_TOKENS, (each.window or math.inf) / 2) for _, each, _ in rows]
            return [
                _Cache(n, _Kind(math.ceil(count), each.window), math.ceil(count) * size)
                for (n, each, size), count in zip(rows, tokens, strict=True)
            ]
        if not states and len({each.window for _, each, _ in rows}) == 1:
            return [_Cache(n, _Kind(_BLOCK_TOKENS, each.window), _BLOCK_TOKENS * size) for n, each, size in rows]
        smallest = _BLOCK_TOKENS * max((size for _, _, size in rows), default=1) or 1
        page = smallest * max(math.ceil(max(states.values(), default=0) / smallest), 1)
        caches = [_Cache(n, _Kind(0), page) for n in states]
        for n, each, size in rows:
            fills = size and page % (_BLOCK_TOKENS * size) == 0
            block_tokens = page // size if fills else page // smallest * _BLOCK_TOKENS
            caches.append(_Cache(n, _Kind(int(block_tokens), each.window), page))
        return caches


def _is_compressed(layers: Sequence[Layer]) -> bool:
    return any(rows.stride > 1 for layer in layers for rows in layer.rows)


def _groups(caches: Sequence[_Cache]) -> list[Sequence[_Cache]]:
    """The rarest kind of layer sets the size of a group, unless the commonest has less than 1.5 times as many."""
    counts = Counter(cache.kind for cache in caches)
    fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
    size, groups = most if most < 1.5 * fewest else fewest, list[Sequence[_Cache]]()
    for kind, count in counts.items():
        alike, number = [cache for cache in caches if cache.kind == kind], math.ceil(count / size)
        groups += [alike[first::number] for first in range(number)]
    return groups
