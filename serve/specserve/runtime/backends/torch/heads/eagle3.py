"""EAGLE-3: each row joins a token's embedding with the state before it, which is the target's or its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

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
        state = torch.cat([*([self._projected(taps)] if fed else []), self._last_states[slots[fed:]]])
        tokens = [token for each, own in zip(segments, entries, strict=True) for token in each.tokens[-len(own) :]]
        embedded = layers.norm("layers.0.input_layernorm", layers.embeddings[cache.on_device(tokens)])
        normed = layers.norm("layers.0.hidden_norm", state)
        state, normed = normed if shape.norm_before_residual else state, torch.cat([embedded, normed], dim=1)

        places, rope = cache.places(segments, entries), layers.rope(cache.on_device(np.concatenate(entries)))
        counts = np.array(list(map(len, entries)))
        for layer in range(shape.layers):
            if layer:
                normed = layers.norm(f"layers.{layer}.input_layernorm", state)
            cache.write(layer, places, *layers.keys_and_values(layer, normed, rope))
            if layer == shape.layers - 1:  # Only each segment's last row goes on, so catching up costs very little.
                last, counts = cache.on_device(counts.cumsum() - 1), np.ones_like(counts)
                state, normed, rope = state[last], normed[last], (rope[0][last], rope[1][last])
            attended = self._attend(layer, segments, layers.queries(layer, normed, rope), counts)
            state = layers.finish(layer, state, attended)

        normed = layers.norm("norm", state)
        self._last_states[slots] = normed if shape.norm_output else state
        wanted = [row for row, segment in enumerate(segments) if segment.logit_rows]
        return layers.linear("lm_head", normed[wanted]) if wanted else None

    def _projected(self, taps: Any) -> Any:
        layers, joined = self._layers, taps.flatten(1)
        if self._shape.fc_norm:
            joined = torch.cat([layers.norm(f"fc_norm.{tap}", part) for tap, part in enumerate(taps.unbind(1))], dim=1)
        return layers.linear("fc", layers.norm("input_norm", joined) if self._shape.norm_before_fc else joined)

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
