"""The seam between text and tokens: what the text layer asks of a backend, and what it gets back."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidRequest
from .options import Options
from .results import FinishReason, Round

_BLOCK = 64  # Comparing this many tokens at once is much faster than one by one.

Mask = NDArray[np.bool_]  # for each token of the vocabulary, whether it may be chosen
Logprobs = Sequence[tuple[int, float]]  # one token's id and log probability, and then those of the likeliest tokens


class Constraint(Protocol):
    """A grammar's hold on one request's output.

    A `path` is tokens that might follow the output so far. Each must be allowed by the mask before it.
    """

    lark: str  # the whole grammar in llguidance's Lark, for a backend that does its own masking
    param: str  # the option that it came from, for errors
    is_slow: bool  # Its latest mask took so long that drafts, which need one for each token, would hold others up.

    def mask(self, path: Sequence[int] = ()) -> Mask:
        """The tokens that may follow the path. There is at least one, and an end token only if the grammar can end."""

    def prepare(self, path: Sequence[int]) -> None:
        """Make the mask after the path ahead of its use. This is for a thread, and holds up no other request."""

    def legal_length(self, tokens: Sequence[int]) -> int:
        """How many of these tokens, from the first, make a path."""

    def forced(self, path: Sequence[int] = (), most: int = 1) -> list[int]:
        """The tokens after the path whose masks allow nothing else, up to `most`. An end token is never among them."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Add a path, without any end token, to the output."""

    @property
    def is_complete(self) -> bool:
        """Whether only an end token can follow the output."""


@dataclass(frozen=True)
class TokenRequest:
    prompt: Sequence[int]
    options: Options
    max_tokens: int  # options.max_tokens, cut to what the context has room for
    end_ids: frozenset[int]
    seed: int  # options.seed, or a fresh one
    is_probe: bool = False  # A health probe leaves nothing in the KV cache, and takes nothing from it.
    constraint: Constraint | None = None
    omitted: int = 0  # Tokens cut out of a draft's prompt. Its draws still take the target's positions.
    prediction: Sequence[int] = ()  # the tokens of options.prediction, all of them in the model's vocabulary
    draft_prompt: Sequence[int] = ()  # the prompt in the draft model's tokens, if that has another tokenizer

    @property
    def penalty_start(self) -> int:
        """The position from which the presence and frequency penalties count tokens."""
        return 0 if self.options.penalize_prompt else len(self.prompt)

    @property
    def min_length(self) -> int:
        """End tokens are banned while the sequence, prompt included, is shorter than this."""
        return len(self.prompt) + self.options.min_tokens

    def check_vocabulary(self, size: int) -> None:
        if (largest := max(self.prompt)) >= size:
            raise InvalidRequest(
                f"The prompt holds token {largest}, which is beyond the model's vocabulary. Remove it.",
                param="input_ids" if largest in self.options.input_ids else None,
            )
        if (largest := max(self.options.biases, default=0)) >= size:
            raise InvalidRequest(
                f"logit_bias has token {largest}, but the model's vocabulary ends at {size - 1}. Remove it.",
                param="logit_bias",
            )


@dataclass(slots=True)  # Every round makes one, and a frozen one takes five times as long to make.
class TokenChunk:
    """What one round, or one step of plain decoding, added to the output. It holds no end token."""

    tokens: list[int]
    finish_reason: FinishReason | None = None
    round: Round | None = None
    logprobs: Sequence[Logprobs] = ()  # for each token, if they were asked for
    # For the prompt's tokens from the second on. They come in chunks of their own, before any output.
    prompt_logprobs: Sequence[Logprobs] = ()
    cached_tokens: int | None = None  # The first chunk that has this number counts.


class TokenSource(Protocol):
    last_pass_at: float = 0.0  # when a forward pass last ended, by `time.monotonic`, if the backend can see that
    is_behind: bool = False  # whether its engine makes steps faster than their chunks are being taken

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """Yield chunks up to one with a finish reason. Closing the generator stops the work."""

    def close(self) -> None: ...


def matching_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of leading tokens that two sequences share."""
    shortest, length = min(len(first), len(second)), 0
    while length + _BLOCK <= shortest and first[length : length + _BLOCK] == second[length : length + _BLOCK]:
        length += _BLOCK
    while length < shortest and first[length] == second[length]:
        length += 1
    return length
