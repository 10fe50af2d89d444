"""EAGLE-3 and MTP, which take a pass for each token. `engine/head_rows.py` has all that they differ in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....engine.head_rows import first_rows, own_features, target_features
from ....engine.runner import Segment
from .cache import HeadCache
from .layers import Layers


class Eagle3:
    def __init__(self, layers: Layers, cache: HeadCache, slots: int) -> None:
        self._layers, self._cache, self._shape = layers, cache, layers.shape
        self._last_states = layers.embeddings.new_zeros(slots, self._shape.hidden_size)

    def __call__(self, segments: Sequence[Segment], entries: Sequence[Any], taps: Any) -> Any:
        """Return the logits of the segments that want a row. Those that are one node each must come last.

        `entries` are each segment's new ones, and `taps` the target's states for those that are not nodes.
        """
        layers, cache, shape = self._layers, self._cache, self._shape
        slots = cache.on_device([segment.slot for segment in segments])
        fed = sum(not segment.parents for segment in segments)
        features = torch.cat([*([target_features(layers, taps)] if fed else []), self._last_states[slots[fed:]]])
        tokens = [token for each, own in zip(segments, entries, strict=True) for token in each.tokens[-len(own) :]]
        state, normed = first_rows(layers, layers.embeddings[cache.on_device(tokens)], features)

        places, rope = cache.places(segments, entries), layers.rope(cache.on_device(np.concatenate(entries)))
        counts = np.array(list(map(len, entries)))
        for layer in range(shape.layers):
            if layer or normed is None:
                normed = layers.norm(f"layers.{layer}.input_layernorm", state)
            cache.write(layer, places, *layers.keys_and_values(layer, normed, rope))
            if layer == shape.layers - 1:  # Only each segment's last row goes on, so catching up costs very little.
                last, counts = cache.on_device(counts.cumsum() - 1), np.ones_like(counts)
                state, normed, rope = state[last], normed[last], (rope[0][last], rope[1][last])
            attended = self._attend(layer, segments, layers.queries(layer, normed, rope), counts)
            state = layers.finish(layer, state, attended)

        self._last_states[slots] = own_features(layers, state)
        wanted = [row for row, segment in enumerate(segments) if segment.logit_rows]
        return layers.linear("lm_head", layers.norm("norm", state[wanted])) if wanted else None

    def _attend(self, layer: int, segments: Sequence[Segment], queries: Any, counts: Any) -> Any:
        """`queries` are for the last `counts` entries of each segment. Shorter ones are padded with their last."""
        cache, window = self._cache, self._shape.windows[layer]
        back = np.maximum(counts[:, None] - 1 - np.arange(counts.max()), 0)  # from each segment's last entry
        own = np.array([[segment.end - 1] for segment in segments]) - back
        oldest = np.zeros_like(own)
        if window:  # As in training, the window stays where it was at the first step of a draft.
            oldest = np.minimum(own, [[segment.tree_start - 1] for segment in segments]) - window + 1
        seen, places = cache.span(segments, oldest[:, 0])
        visible = cache.on_device((seen[:, None] >= oldest[..., None]) & (seen[:, None] <= own[..., None]))
        if counts.max() == 1:
            return self._layers.attend(queries[:, None], *cache.read(layer, places), visible)[:, 0]
        padded = queries[cache.on_device(counts.cumsum()[:, None] - 1 - back)]
        real = cache.on_device(np.flatnonzero(np.arange(counts.max()) < counts[:, None]))
        return self._layers.attend(padded, *cache.read(layer, places), visible).flatten(0, 1)[real]
