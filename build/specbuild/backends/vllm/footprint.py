"""How vLLM lays out its caches.

All layers take their blocks from one pool. Layers that keep the same tokens form groups of one size, and a block has a
page for each layer of a group. So a recurrent state costs a whole block, and a group that is short of layers is padded.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ...models.layers import Layer, Rows
from ..footprint import Caches, EngineFootprint

_BLOCK_TOKENS = 16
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
        is_compressed = any(rows.stride > 1 for layer in layers for rows in layer.rows)
        groups = _packed_groups(self._packed(layers)) if is_compressed else _groups(self._paged(layers))
        block = max((sum(cache.page for cache in group if cache.layer in held) for group in groups), default=0)
        counts = zip(*(self._blocks(group[0].kind) for group in groups), strict=True)
        return Caches(*(block * sum(count) for count in counts))

    def _blocks(self, kind: _Kind) -> Caches:
        """The blocks that one group takes."""
        if not kind.block_tokens:
            return Caches(per_request=_STATES + self._drafted)
        length = self._sequence_tokens
        if not (window := kind.window):
            return Caches(1 / kind.block_tokens, -length % kind.block_tokens / kind.block_tokens)

        def holding(tokens: int) -> int:
            return math.ceil(min(window - 1 + tokens, length) / kind.block_tokens) + 1

        # Blocks leave a window only after their step, and a step is scheduled ahead of those in the pipeline's stages.
        in_flight = (self._plan.target.spec.pipeline_parallel + 1) * self._step_tokens
        steady = holding(min(self._drafted + 1, in_flight))
        return Caches(0, steady, holding(in_flight) - steady)

    def _rows(self, layers: Sequence[Layer]) -> list[tuple[int, Rows, float]]:
        """Each cache of rows, with its layer's index and the bytes of a token."""
        rows = [(index, each) for index, layer in enumerate(layers) for each in layer.rows]
        return [(index, each, each.token_bytes(self._kv_bytes, self._ranks)) for index, each in rows]

    def _paged(self, layers: Sequence[Layer]) -> list[_Cache]:
        """Each layer's caches. Where they are of several kinds, blocks grow until all their pages have one size."""
        rows = self._rows(layers)
        states = {
            index: layer.state.bytes(self._number_bytes, self._ranks, further_inputs=self._drafted)
            for index, layer in enumerate(layers)
            if layer.state
        }
        if not states and len({each.window for _, each, _ in rows}) == 1:
            return [
                _Cache(index, _Kind(_BLOCK_TOKENS, each.window), _BLOCK_TOKENS * size) for index, each, size in rows
            ]
        least = _BLOCK_TOKENS * max((size for _, _, size in rows), default=1) or 1
        page = least * max(math.ceil(max(states.values(), default=0) / least), 1)
        caches = [_Cache(index, _Kind(0), page) for index in states]
        for index, each, size in rows:
            fills_page = size and page % (_BLOCK_TOKENS * size) == 0
            block_tokens = page // size if fills_page else page // least * _BLOCK_TOKENS
            caches.append(_Cache(index, _Kind(int(block_tokens), each.window), page))
        return caches

    def _packed(self, layers: Sequence[Layer]) -> list[_Cache]:
        """DeepSeek V4's caches keep pages of their own sizes. A compressor's float32 rows have the shortest blocks."""
        caches = []
        for index, rows, size in self._rows(layers):
            tokens = 64 if rows.window else 256
            if rows.number_bytes == 4:
                tokens = 4 if rows.window == 8 else 8
            caches.append(_Cache(index, _Kind(tokens, rows.window), tokens * size))
        return caches


def _groups(caches: Sequence[_Cache]) -> list[Sequence[_Cache]]:
    """The rarest kind of layer sets the size of a group, unless the commonest has less than 1.5 times as many."""
    counts = Counter(cache.kind for cache in caches).values()
    fewest, most = min(counts, default=1), max(counts, default=1)
    size = most if most < 1.5 * fewest else fewest
    return _divided(caches, lambda alike: len(alike) / size)


def _packed_groups(caches: Sequence[_Cache]) -> list[Sequence[_Cache]]:
    """The compressed caches are one group, and no other group is larger."""
    size = sum(cache.page for cache in caches if not cache.kind.window)
    return _divided(caches, lambda alike: sum(cache.page for cache in alike) / size)


def _divided(caches: Sequence[_Cache], parts: Callable[[list[_Cache]], float]) -> list[Sequence[_Cache]]:
    """Each kind's layers are dealt out to its groups in turn, so that every stage of a pipeline has some of each."""
    groups: list[Sequence[_Cache]] = []
    for kind in dict.fromkeys(cache.kind for cache in caches):
        alike = [cache for cache in caches if cache.kind == kind]
        count = min(math.ceil(parts(alike)), len(alike))
        groups += [alike[first::count] for first in range(count)]
    return groups
