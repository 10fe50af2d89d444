"""How EAGLE-3 and MTP make the rows that their decoder layers take, on any backend's arrays.

A row joins a token's embedding with a *feature* of the token before it. That comes from the target's hidden states if
the target has computed that token, and otherwise from the head's own last layer.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..api.heads import HeadShape

UNLISTED = -1e4  # the logit of a token that a head lacks. It is finite, because a grammar may allow only such tokens.


class HeadWeights(Protocol):
    """The names are those of `HeadShape.tensors`, without `.weight`. Rows are [rows, width]."""

    shape: HeadShape

    def norm(self, name: str, rows: Any) -> Any: ...

    def linear(self, name: str, rows: Any) -> Any: ...

    def join(self, parts: Sequence[Any]) -> Any:
        """Side by side."""


def target_features(weights: HeadWeights, taps: Any) -> Any:
    """`taps` is [rows, taps, width]. MTP reads what the target's LM head does, so `input_norm` is the target's norm."""
    shape, parts = weights.shape, [taps[:, tap] for tap in range(taps.shape[1])]
    if shape.fc_norm:
        parts = [weights.norm(f"fc_norm.{tap}", part) for tap, part in enumerate(parts)]
    joined = weights.norm("input_norm", weights.join(parts)) if shape.norm_before_fc else weights.join(parts)
    return joined if shape.method == "mtp" else weights.linear("fc", joined)


def own_features(weights: HeadWeights, states: Any) -> Any:
    """From the results of the head's last layer."""
    return weights.norm("norm", states) if weights.shape.norm_output else states


def first_rows(weights: HeadWeights, embeddings: Any, features: Any) -> tuple[Any, Any]:
    """The first layer's residual, and the input of its attention if that is not just the residual's norm."""
    if weights.shape.method == "mtp":
        parts = weights.norm("pre_fc_norm_embedding", embeddings), weights.norm("pre_fc_norm_hidden", features)
        return weights.linear("fc", weights.join(parts)), None
    normed = weights.norm("layers.0.hidden_norm", features)
    joined = weights.join([weights.norm("layers.0.input_layernorm", embeddings), normed])
    return normed if weights.shape.norm_before_residual else features, joined


def draft_ids(shape: HeadShape, offsets: NDArray[Any] | None) -> NDArray[np.int64] | None:
    """The target's id of each of the head's tokens, from its `d2t`, or None if they are the same.

    It raises a ValueError whose message follows "The d2t of the head".
    """
    ids = np.arange(shape.draft_vocab_size) + (0 if offsets is None else offsets.astype(np.int64))
    if ids.min() < 0 or ids.max() >= shape.vocab_size or len(np.unique(ids)) < len(ids):
        raise ValueError(
            "does not lead to different tokens of the target. "
            "It must hold the target's id minus the head's, for each of the head's tokens."
        )
    return None if np.array_equal(ids, np.arange(shape.vocab_size)) else ids
