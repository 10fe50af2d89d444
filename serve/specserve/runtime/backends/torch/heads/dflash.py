"""DFlash: the target's states give every layer its keys and values, and a block of mask tokens attends to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....engine.runner import Segment
from .cache import HeadCache
from .layers import Layers


class DFlash:
    def __init__(self, layers: Layers, cache: HeadCache, embedding_scale: float) -> None:
        self._embedding_scale = embedding_scale
        self._layers, self._cache, self._shape = layers, cache, layers.shape

    def __call__(self, segments: Sequence[Segment], entries: Sequence[Any], taps: Any) -> Any:
        """Add each segment's `entries` from the target's `taps`, and return the logits of the wanted blocks."""
        layers, cache = self._layers, self._cache
        context = layers.norm("hidden_norm", layers.linear("fc", taps.flatten(1)))
        places, rope = cache.places(segments, entries), layers.rope(cache.on_device(np.concatenate(entries)))
        for layer in range(self._shape.layers):
            cache.write(layer, places, *layers.keys_and_values(layer, context, rope))
        drafting = [segment for segment in segments if segment.block]
        return self._blocks(drafting) if drafting else None

    def _blocks(self, segments: Sequence[Segment]) -> Any:
        """A block is always computed whole, since its first rows attend to its last. Its KV is never stored."""
        layers, cache, shape = self._layers, self._cache, self._shape
        ends = np.array([segment.end for segment in segments])
        tokens = np.full((len(segments), shape.block_size), shape.mask_token_id)
        tokens[:, 0] = [segment.tokens[-1] for segment in segments]
        state = layers.embeddings[cache.on_device(tokens)] * self._embedding_scale
        rope = layers.rope(cache.on_device(ends[:, None] + np.arange(shape.block_size)))
        views = {window: self._view(segments, ends, window) for window in set(shape.windows)}
        for layer, window in enumerate(shape.windows):
            (places, visible), normed = views[window], layers.norm(f"layers.{layer}.input_layernorm", state)
            pairs = zip(cache.read(layer, places), layers.keys_and_values(layer, normed, rope), strict=True)
            keys, values = (torch.cat(pair, dim=1) for pair in pairs)
            attended = layers.attend(layers.queries(layer, normed, rope), keys, values, visible)
            state = layers.finish(layer, state, attended)
        first = int(not shape.sample_from_anchor)
        wanted = torch.cat([rows[first : first + each.block] for rows, each in zip(state, segments, strict=True)])
        return layers.linear("lm_head", layers.norm("norm", wanted))

    def _view(self, segments: Sequence[Segment], ends: Any, window: int | None) -> tuple[Any, Any]:
        """The places of the context that a layer reads, and which of that and of the block each row sees."""
        size = self._shape.block_size
        seen, places = self._cache.span(segments, ends - window if window else np.zeros_like(ends))
        visible = np.ones((len(segments), size, seen.shape[1] + size), np.bool_)
        visible[:, :, :-size] = (seen < ends[:, None])[:, None]
        if window and self._shape.window_moves:
            visible[:, :, :-size] &= seen[:, None] > (ends[:, None] + np.arange(size) - window)[..., None]
        if window and not self._shape.sliding_window_non_causal:
            visible[:, :, -size:] = np.tri(size, dtype=np.bool_)
        return places, self._cache.on_device(visible)
