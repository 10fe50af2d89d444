"""The runner of an EAGLE-3 or MTP head. Its engine is a decoder's, with the matrix `fc` and some norms before that.

The norms are named `inputs.NAME`, and `draft_ids` holds the target's id of each token that the head has. Without its
own embeddings or LM head, it uses those that the target has loaded.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...api.heads import HeadEntry
from ...engine.head_rows import UNLISTED, first_rows, own_features, target_features
from ...engine.runner import Segment
from ...engine.sampling import Logits
from .library import buffer_of, padded
from .runner import CpuRunner

Rows = NDArray[np.float32]


class CpuHeadRunner(CpuRunner):
    is_head = True

    def __init__(self, folder: Path, entry: HeadEntry, target: CpuRunner) -> None:
        assert entry.shape
        self.shape, self._target = entry.shape, target
        # For each slot, the feature that the head has made of its sequence's last entry, and of each node after that.
        self._features: list[dict[int, Rows]] = [{} for _ in range(target.slots)]
        super().__init__(folder, entry.max_seq_len, target.slots, target.kernels)

    def _finish_loading(self) -> None:
        model, lender = self.model, self._target.model
        self._embeddings = getattr(model, "embeddings", lender.embeddings)
        if "head" not in model.matrices:
            model.struct.head = lender.struct.head
        self._gains = {name: model.floats(f"inputs.{name}") for name in self.shape.input_norms()}
        self._gains["norm"], self.vocab_size = model.floats("norm"), self.shape.vocab_size
        self._draft_ids = model.floats("draft_ids").astype(np.intp)
        self.forward([Segment(0, 0, [0, 0], 1)])

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        """Every node gets a row, even if it wants none, since its children need its feature."""
        given = [_computed_part(segment) for segment in segments if segment.end > 1]
        rows = dict(zip([each.slot for each in given], self._logits(given) if given else (), strict=True))
        none = np.empty((0, self.vocab_size), np.float32)
        return [rows[each.slot][-each.logit_rows :] if each.logit_rows else none for each in segments]

    def norm(self, name: str, rows: Rows) -> Rows:
        squares = np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]) + np.float32(self.shape.norm_epsilon)
        return np.asarray(rows / np.sqrt(squares)[:, None] * self._gains[name])

    def linear(self, name: str, rows: Rows) -> Rows:
        matrix = self.model.matrices[name]
        results = np.empty((len(rows), padded(matrix.outputs)), np.float32)
        how = self.instruction_set.encode(), self.threads
        self._library.multiply(self.model.struct, matrix, buffer_of(rows), buffer_of(results), *how)
        return np.ascontiguousarray(results[:, : matrix.outputs])

    def join(self, parts: Sequence[Any]) -> Rows:
        return np.hstack(parts)

    def _logits(self, segments: Sequence[Segment]) -> list[Logits]:
        tokens = [token for segment in segments for token in segment.tokens]
        residual, inputs = first_rows(self, self._embeddings.rows(tokens), self._features_before(segments))
        states = np.empty((sum(segment.logit_rows for segment in segments), residual.shape[1]), np.float32)
        more = {} if inputs is None else {"first_inputs": inputs}
        logits = self._pass(segments, embeddings=residual, final_states=states, **more)
        made = iter(own_features(self, states))
        for segment in segments:
            if not segment.parents:
                self._features[segment.slot].clear()
            self._features[segment.slot] |= zip(
                range(segment.end - segment.logit_rows, segment.end), made, strict=False
            )
        return list(map(self._over_the_vocabulary, logits)) if len(self._draft_ids) else logits

    def _features_before(self, segments: Sequence[Segment]) -> Rows:
        """One product serves all the entries that follow a token which the target has computed."""
        states, taps = self._target.cache.hidden_states, self.shape.taps
        fed = [states(taps, each.target_pages, each.start - 1, each.end - 1) for each in segments if not each.parents]
        from_target, rows = iter(target_features(self, np.concatenate(fed)) if fed else ()), []
        for segment in segments:
            first, own = segment.tree_start, self._features[segment.slot]
            if segment.parents:
                rows += [own[first + parent] for parent in segment.parents[segment.start - first :]]
            else:
                rows += [next(from_target) for _ in segment.tokens]
        return np.array(rows)

    def _over_the_vocabulary(self, logits: Logits) -> Logits:
        whole = np.full((len(logits), self.vocab_size), UNLISTED, np.float32)
        whole[:, self._draft_ids] = logits if "head" in self.model.matrices else logits[:, self._draft_ids]
        return whole


def _computed_part(segment: Segment) -> Segment:
    """Entry 0 is empty."""
    tokens = segment.tokens[int(not segment.start) :]
    return replace(
        segment,
        start=max(segment.start, 1),
        tokens=tokens,
        logit_rows=len(tokens) if segment.parents else segment.logit_rows,
    )
