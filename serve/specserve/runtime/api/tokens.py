"""The seam between text and tokens: what the text layer asks of a backend, and what it gets back."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from .errors import InvalidRequest
from .options import Options
from .results import FinishReason, Round

_BLOCK = 64  # Comparing this many tokens at once is much faster than one by one.


@dataclass(frozen=True)
class TokenRequest:
    prompt: Sequence[int]
    options: Options
    max_tokens: int  # options.max_tokens, cut to what the context has room for
    end_ids: frozenset[int]
    seed: int  # options.seed, or a fresh one
    is_probe: bool = False  # A health probe leaves nothing in the KV cache, and takes nothing from it.

    @property
    def min_length(self) -> int:
        """End tokens are banned while the sequence, prompt included, is shorter than this."""
        return len(self.prompt) + self.options.min_tokens

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    def check_vocabulary(self, size: int) -> None:
        if (largest := max(self.prompt)) >= size:
            raise InvalidRequest(
                f"The prompt holds token {largest}, which is beyond the model's vocabulary. Remove it.",
                param="input_ids" if largest in self.options.input_ids else None,
            )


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


def matching_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of leading tokens that two sequences share."""
    shortest, length = min(len(first), len(second)), 0
    while length + _BLOCK <= shortest and first[length : length + _BLOCK] == second[length : length + _BLOCK]:
        length += _BLOCK
    while length < shortest and first[length] == second[length]:
        length += 1
    return length
