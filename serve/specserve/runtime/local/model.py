"""What the in-process engine needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..sampling import Logits


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a forward pass."""

    slot: int
    start: int  # positions before this are read from the slot's KV cache, and the rest overwritten
    tokens: Sequence[int]
    logit_rows: int  # for how many of the last tokens logits are wanted; at least 1


class Model(Protocol):
    """A model with a KV cache of `slots` sequences, each up to `max_seq_len` long."""

    vocab_size: int
    max_seq_len: int
    slots: int
    kv_bytes_per_token: int

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        """Return a [logit_rows, vocab_size] array for each segment."""

    def copy_prefix(self, source: int, destination: int, length: int) -> None: ...

    def release(self, slot: int) -> None:
        """Give the memory of a slot back."""
