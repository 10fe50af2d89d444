"""The seam between the speculation loop and an engine, which runs one model for many requests."""

import functools
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..api.errors import ServerError
from ..api.results import DraftSource, Round
from ..api.tokens import Logprobs, TokenRequest, matching_prefix
from .cost import CostCurve
from .policy import DraftPlan
from .tree import Tree

Candidates = Sequence[tuple[int, float]]  # the likeliest next tokens, from the best down, each with its confidence


@dataclass(slots=True)
class Draft:
    tokens: list[int]
    confidences: Sequence[float] = ()  # for each token, if the engine gives them
    # With this, the draft has yet to run. The target's `verify` takes it, and then fills in `tokens`, or `error`.
    pending: Any = None
    error: Exception | None = None


class PendingChain(Tree):
    """A proposal whose tokens the host learns only when the target has verified them, so it has no nodes."""

    __slots__ = ("draft", "source")
    nodes = ()  # type: ignore[assignment]

    def __init__(self, source: DraftSource, draft: Draft) -> None:
        self.source, self.draft = source, draft

    def __len__(self) -> int:
        return len(self.draft.tokens)

    def report(self, verdict: Sequence[int], used: int, forced: int) -> Round | None:
        drafted = self.draft.tokens
        return _chain_report(self.source, len(drafted), matching_prefix(drafted, verdict[:used])) if drafted else None


_chain_report = functools.cache(Round)  # There are few different ones, and finding one is faster than making it.


class Preempted(ServerError):
    """An engine raises this in a request whose KV cache it needs for others.

    The request closes its sessions, sets `tokens`, and awaits the error. That ends when there is room for those tokens.
    """

    tokens: Sequence[int] = ()

    def __await__(self) -> Generator["Preempted", None, None]:
        yield self


@dataclass(slots=True)
class HiddenStates:
    """Where a target keeps the hidden states of a sequence. They lie beside its KV, and never leave its device."""

    pages: Sequence[int]
    length: int  # It has them for this many tokens, from the first on.


@dataclass(slots=True)
class Verdict:
    """The tokens that the target chose in one verification, or in plain decoding."""

    tokens: list[int]  # the accepted path, and then the bonus token
    hidden_states: HiddenStates | None = None  # up to the token before the bonus token, if the engine keeps any
    logprobs: Sequence[Logprobs] = ()  # for each token, if the request asks for them
    cached_tokens: int | None = None  # of the prompt, as the session's first call found them, if the engine says


class Session(Protocol):
    """One request's use of one engine.

    `tokens` is the prompt and the output so far, so it only grows from call to call. Within one call, end
    tokens are banned at every position or at none, because the loop ends a round at the request's `min_length`.

    If the request has a constraint, that has been advanced to the end of `tokens`. A proposal then holds only legal
    paths, and a verdict must be one, apart from a last end token. A draft may be illegal, since the loop cuts it.
    """

    unsettled: int  # A drafter may set this, and its next call may then change so many of the last `tokens`.

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        """Draft a chain, as far as the plan allows."""

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        """Give `count` candidates after each of the last `rows` of the sequence's last token and the tree's nodes.

        An earlier call must have been given the other nodes. Only an engine that takes branches has this.
        """

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        """Choose the next tokens, and keep the KV of the accepted path. An engine may ignore the proposal."""

    def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        """Decode up to `count` tokens without speculation. It does not stop at an end token."""

    def close(self) -> None: ...


class ScoringSession(Session, Protocol):
    """The session of an engine whose backend takes `prompt_logprobs`."""

    def score(self, tokens: Sequence[int], alternatives: int) -> AsyncGenerator[list[Logprobs], None]:
        """Yield the log probabilities of the tokens from the second on, some at a time. This is its first call."""


class HeadSession(Session, Protocol):
    """The session of a trained head. It drafts from the target's hidden states."""

    def follow(self, states: HiddenStates) -> None:
        """Take the states of the target's latest verdict."""

    def reach(self, length: int) -> int:
        """The most tokens that it can draft after a sequence of this length."""

    def can_expand(self, length: int) -> bool:
        """Whether it can grow a tree there, which needs the target's states for all but the last token."""


class Engine(Protocol):
    vocab_size: int
    max_seq_len: int
    max_branches: int  # in a proposal; 1 if it verifies only chains
    cost: CostCurve  # The engine measures it, because only the engine knows how many rows shared a step.
    plain_run: int  # tokens to decode between two plans; it is larger where each call has a high overhead
    holds_plans: bool  # Its rounds are so short that under load one plan must serve for several.
    gives_confidences: bool
    draft_context: int | None  # As a draft, it reads only about so many tokens of a long prompt.
    seed_fixes_text: bool  # whether a seed gives the same text at every draft length

    def open(self, request: TokenRequest) -> Session: ...
