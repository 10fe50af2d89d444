"""The seam between the in-process engine and a runner, which does one model's batched passes and returns tokens."""

import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..api.options import Options
from ..api.tokens import Mask as Mask
from ..speculation.tree import ROOT

NOT_FINITE = -1  # the token of a row whose logits hold a NaN or allow nothing; it fails only that row's request
_DECODE_TOKENS = 16  # A segment with up to this many tokens beyond its rows is still scheduled as decoding.
_FIRST_PAGES = range(2**31)  # the table of a sequence that has the runner to itself, as in a warm-up
MAX_TENTATIVE = 128  # entries that a recurrent model can take back: a tree, a chain and a few unsettled tokens
SAVED_STATES_PER_SLOT = 3  # A request saves up to so many; see `states.py`.
STATES_PER_SLOT = SAVED_STATES_PER_SLOT + 2  # with its running state, and as much again for its tentative entries


# The classes here are not frozen, because a round makes many and a frozen one takes five times as long to make.
@dataclass(slots=True)
class Segment:
    """One sequence's share of a pass. Its tokens go into the KV cache as the sequence's entries from `start` on."""

    slot: int  # the sequence's number among those that are running
    start: int
    tokens: Sequence[int]
    logit_rows: int  # A row is wanted after each of this many of the last tokens.
    # The sequence's last entries, up to the end of this segment, may be the nodes of a tree. These are their parents,
    # as in `Tree.parents`. A node attends to the entries before the tree and to its own ancestors.
    parents: Sequence[int] = ()
    cached: Sequence[int] = ()  # the tokens of the entries before `start`; they are needed only for penalties

    options: Options = field(default_factory=Options)
    seed: int = 0
    masks: Sequence[Mask | None] = ()  # one for each row, or none at all

    pages: Sequence[int] = _FIRST_PAGES  # the sequence's page table, which may reach beyond the segment's end

    # A runner returns these only if they are asked for.
    candidates: int = 0
    logprobs: int | None = None  # how many alternatives to give beside the chosen token

    # With this, the last tokens are only placeholders for those that a draft chooses. Such a segment is never split.
    draft: "Drafting | None" = None
    penalty_start: int = 0  # The presence and frequency penalties count only the tokens from this position on.
    omitted: int = 0  # as in `TokenRequest`; only a runner with a `draft_context` is given any
    settled: int = sys.maxsize  # A later pass may take back the entries from here on, as it may a tree's nodes.
    is_scoring: bool = False  # Its rows are for a prompt's log probabilities, so it is a prefill however many it has.

    # These two are for a head; see `head_session.py`.
    target_pages: Sequence[int] = _FIRST_PAGES  # where the target keeps the sequence's hidden states
    block: int = 0  # With this, the one logit row stands for so many rows of a block, and `masks` are for those.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_prefill(self) -> bool:
        return len(self.tokens) > self.logit_rows + _DECODE_TOKENS or self.is_scoring

    @property
    def tree_start(self) -> int:
        return self.end - len(self.parents)

    def absorbed_after(self, absorbed: int) -> int:
        """How many entries a recurrent state holds for good after this pass, given how many it held before."""
        return max(absorbed if self.start else 0, min(self.settled, self.tree_start))

    def table(self, page_size: int) -> Sequence[int]:
        """The pages up to the segment's end."""
        return self.pages[: pages_for(self.end, page_size)]

    def lineage(self, entry: int) -> list[int]:
        """The entries of a node's ancestors and of the node, in order. It is empty for an entry before the tree."""
        first, entries = self.tree_start, []
        node = max(entry - first, ROOT)
        while node != ROOT:
            entries.append(first + node)
            node = self.parents[node]
        return entries[::-1]

    def split(self, count: int) -> "tuple[Segment, Segment]":
        """The first `count` tokens, and the rest, which go in a later pass."""
        later = len(self.tokens) - count
        rows, nodes = max(0, self.logit_rows - later), max(0, len(self.parents) - later)
        first = replace(
            self, tokens=self.tokens[:count], logit_rows=rows, parents=self.parents[:nodes], masks=self.masks[:rows]
        )
        first.block = 0 if later else self.block
        cached = [*self.cached[: self.start], *first.tokens] if self.options.penalized else ()
        rest = replace(self, start=first.end, tokens=self.tokens[count:], cached=cached)
        return first, replace(rest, logit_rows=self.logit_rows - rows, masks=self.masks[rows:])


@dataclass(slots=True)
class Drafting:
    """The draft model's steps that an asynchronous runner queues ahead of its own pass, on the same device."""

    runner: "Runner"
    segment: Segment  # the one or two tokens that the draft lacks, with one row
    steps: int  # how many tokens it chooses, each after the one before


@dataclass(slots=True)
class Row:
    """The model's choice of the token that follows one entry."""

    token: int
    # The best tokens, each with its softmax share of the scores that chose `token`. The first is `token` itself.
    candidates: Sequence[tuple[int, float]] = ()
    # From the model's own logits, before any sampling option: first for `token`, and then for the likeliest tokens.
    logprobs: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Output:
    """One segment's results from a pass."""

    # A runner may give None for a node that cannot be accepted, because the row of its parent chose another token.
    rows: list[Row | None]
    drafted: list[int] = field(default_factory=list)  # the tokens that took the places of the placeholders


class Runner(Protocol):
    """A model that runs up to `slots` sequences at once, each up to `max_seq_len` long.

    It has the memory of a paged KV cache, but `blocks.py` decides what each page holds. Its methods are called one at
    a time, though not always from the same thread.
    """

    vocab_size: int
    max_seq_len: int
    slots: int
    max_branches: int = 1  # in a proposal
    on_gpu: bool = False
    draft_context: int | None = None  # As a draft, it reads only about so many tokens of a long prompt.
    exact: bool = False  # A token's logits are known to be the same bits whatever shares its pass.

    kv_bytes_per_token: int
    page_size: int = 32  # in tokens
    pages: int | None = None  # how many it has; None is as many as its slots can fill
    shares_pages: bool = True  # whether two running sequences can read one page, or each needs a copy

    # Recurrent layers keep a state for each slot, which cannot be taken back once it has absorbed an entry. So a pass
    # absorbs only what `Segment.absorbed_after` says, and notes enough of the later entries for the next pass to start
    # at any of them. A segment that starts at 0 has a fresh state. A pass that fails leaves every state as it was.
    state_bytes: int = 0  # of one state; 0 if it has no recurrent layers

    # For a head, it keeps the input of these layers beside the KV of each token. Layer 0 takes the embeddings.
    taps: Sequence[int] = ()
    is_head: bool = False
    block_tokens: int | None = None  # how many tokens a head drafts in one pass, if not one at a time

    # An asynchronous runner only queues work on a device, and takes segments whose `draft` is on another like it.
    is_asynchronous: bool = False
    drafting_seconds: float = 0.0  # the part of its last pass that such a draft took

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        """One pass. No two segments have the same slot."""

    def launch(self, segments: Sequence[Segment]) -> Generator[None, None, list[Output]]:
        """The same pass. On an asynchronous runner this never blocks, but yields while the device is busy."""
        yield from ()
        return self.run(segments)

    def keep(self, slot: int, pages: Sequence[int], start: int, entries: Sequence[int]) -> None:
        """Move an accepted path's entries down, so that they are the entries from `start` on."""
        assert self.max_branches == 1, "The accepted part of a chain is already in place, but that of a tree is not."

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Give each destination the contents of its source."""

    def resume(self, slot: int, tokens: Sequence[int]) -> None:
        """The slot goes on from these tokens, whose pages came from the prefix cache. Restore what pages lack."""
        return

    def save_state(self, slot: int, place: int) -> None:
        """Copy what the slot's state has absorbed. There are `SAVED_STATES_PER_SLOT` places for each slot."""
        assert not self.state_bytes

    def load_state(self, slot: int, place: int, length: int) -> None:
        """Give the slot a copy of a saved state, which has absorbed `length` entries."""
        assert not self.state_bytes


def pages_for(entries: int, page_size: int) -> int:
    return -(-entries // page_size)


def places_of(entries: NDArray[np.int64], pages: Sequence[int], page_size: int) -> NDArray[np.int64]:
    """Where some entries of a sequence lie, if all the pages are laid end to end."""
    indexes = entries // page_size
    return np.asarray(
        np.array(pages[: indexes.max(initial=0) + 1], np.int64)[indexes] * page_size + entries % page_size
    )
