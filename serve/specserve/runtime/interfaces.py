"""The seams between the text layer, the speculation loop and the engines."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from .cost import CostCurve
from .errors import InvalidRequest
from .options import Options
from .results import DraftSource, FinishReason, Round

# Told each drafted token and the draft's confidence in it; answers whether to draft another.
KeepDrafting = Callable[[int, float], bool]


@dataclass(frozen=True)
class TokenRequest:
    prompt: Sequence[int]
    options: Options
    max_tokens: int  # options.max_tokens, cut to what the context has room for
    end_ids: frozenset[int]
    seed: int  # options.seed, or a fresh one

    @property
    def min_length(self) -> int:
        """End tokens are banned while the sequence, prompt included, is shorter than this."""
        return len(self.prompt) + self.options.min_tokens

    def check_vocabulary(self, size: int) -> None:
        if (largest := max(self.prompt)) >= size:
            raise InvalidRequest(f"The prompt holds token {largest}, which the model has no row for. Remove it.")


@dataclass(frozen=True)
class Proposal:
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] | None = None
    source: DraftSource = "model"


@dataclass(frozen=True)
class TokenChunk:
    """What one round, or one step of plain decoding, added to the output. It holds no end token."""

    tokens: list[int]
    finish_reason: FinishReason | None = None
    round: Round | None = None


class TokenSource(Protocol):
    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """Yield chunks up to one with a finish reason. Closing the generator stops the work."""

    def close(self) -> None: ...


class Session(Protocol):
    """One request's hold on one engine.

    `tokens` is the prompt and the output so far. It only ever grows from call to call, and a call
    never spans `min_length`: all of its positions ban the end tokens, or none does.
    """

    async def propose(self, tokens: Sequence[int], count: int, keep_drafting: KeepDrafting) -> Proposal:
        """Draft up to `count` tokens. An engine without confidences never calls `keep_drafting`."""

    async def verify(self, tokens: Sequence[int], proposal: Sequence[int]) -> list[int]:
        """Return the accepted prefix of the proposal and one more token.

        What comes back is the truth even if the engine ignored the proposal.
        """

    def stream(self, tokens: Sequence[int], count: int) -> AsyncGenerator[list[int], None]:
        """Decode `count` tokens without speculation, end tokens included."""


class Engine(Protocol):
    vocab_size: int
    max_seq_len: int
    # Measured by the engine, which alone knows how many rows shared a step.
    cost: CostCurve
    # Plain tokens to decode between two decisions of the policy: more where a call is dear.
    plain_run: int
    gives_confidences: bool
    # Whether a seed gives the same text at every draft length.
    seed_fixes_text: bool

    def open(self, request: TokenRequest) -> AbstractAsyncContextManager[Session]: ...


def matching_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of leading tokens that two sequences share."""
    shortest = min(len(first), len(second))
    return next((i for i in range(shortest) if first[i] != second[i]), shortest)
