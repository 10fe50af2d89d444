"""Trained draft heads in plain PyTorch, on the target's device. A build reads this file, so it imports no torch."""

from collections.abc import Sequence
from typing import Any, Protocol

from ....api.heads import HeadShape
from ....engine.runner import Runner

Span = tuple[Sequence[int], int, int]  # a sequence's page table, and the start and end of some of its tokens

GATHERED_TOKENS = 2**16  # Attention reads a copy of the KV cache, of at most this many tokens or one sequence.
MAX_ROWS = 1024  # of queries at once, unless one segment has more


class TappedRunner(Runner, Protocol):
    """A target that a head can draft for."""

    @property
    def tables(self) -> tuple[Any, Any]:
        """The weights of its embeddings and of its LM head."""

    @property
    def embedding_scale(self) -> float:
        """What its embedding layer multiplies those weights by, as Gemma's does."""

    def hidden_states(self, spans: Sequence[Span]) -> Any:
        """[tokens, taps, width] on its device, for one span after another."""


def workspace_bytes(shape: HeadShape, sequences: int, max_seq_len: int, each: int) -> int:
    """An upper estimate of what a pass takes beside the weights and the cache. `each` is the bytes of a number."""
    gathered = max(min(GATHERED_TOKENS, sequences * max_seq_len), max_seq_len)
    queries, logit_rows = shape.block_size or 1, min(MAX_ROWS, sequences * (shape.block_tokens or 1))
    attention = gathered * (4 * shape.kv_heads * shape.head_size + 3 * shape.heads * queries) * each
    row = 3 * shape.intermediate_size * each + 12 * len(shape.taps) * shape.target_hidden_size
    return attention + 2 * MAX_ROWS * row + (8 * logit_rows + 1024) * shape.vocab_size
