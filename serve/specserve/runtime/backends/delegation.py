"""What the backends share whose engine schedules and speculates by itself."""

from collections.abc import Mapping
from typing import Any

from ..api.errors import ServerError, UnsupportedOption
from ..api.options import Options
from ..api.results import DraftSource, FinishReason, Round
from ..api.tokens import Logprobs, TokenChunk, TokenRequest
from .guidance import GrammarCheck


class Answer:
    """Turns one request's steps into chunks."""

    def __init__(self, request: TokenRequest, grammar: GrammarCheck | None, source: DraftSource, engine: str) -> None:
        self.length = 0  # the tokens that the engine has given so far
        self._request, self._grammar, self._source, self._engine = request, grammar, source, engine
        self._rounds: dict[tuple[int, int], Round] = {}  # Making one costs more than the rest of a step.

    def add(self, new: list[int], their_reason: str | None, drafted: int, accepted: int) -> TokenChunk:
        """`new` has the end token, if there is one. Drafts that were accepted past the answer's end do not count."""
        ends, end = self._request.end_ids, list[int]()
        if not ends.isdisjoint(new):
            index = next(i for i, token in enumerate(new) if token in ends)
            new, end = new[:index], [new[index]]
        self.length += len(new)
        reason: FinishReason | None = None
        if (self._grammar and self._grammar.follow(new, end)) or end:
            reason = "stop"
        elif self.length == self._request.max_tokens or their_reason == "length":
            reason = "length"
        elif their_reason == "stop":
            reason = "stop"
        elif their_reason:
            raise ServerError(f"{self._engine} ended the request early, as {their_reason}. See the server's log.")
        counts = drafted, min(accepted, len(new) + len(end))
        if any(counts) and counts not in self._rounds:
            self._rounds[counts] = Round(self._source, max(counts), counts[1])
        return TokenChunk(new, reason, self._rounds.get(counts))


def ranked_logprobs(token: int, values: Mapping[int, float], alternatives: int) -> Logprobs:
    """If `values` lacks the token, it tied with the best, and two searches broke the tie differently."""
    ranked = sorted(values.items(), key=lambda pair: (-pair[1], pair[0]))
    return [(token, values.get(token, ranked[0][1])), *ranked[:alternatives]]


def check_draft_tokens(options: Options, backend: str, length: int, backs_off: bool) -> None:
    if options.draft_tokens not in (None, length):
        raise UnsupportedOption(
            f"draft_tokens is {options.draft_tokens}, but the {backend} backend drafts {length} for every request"
            f"{', and fewer under load' * backs_off}. Leave it out.",
            param="draft_tokens",
        )


def draft_schedule(length: int, max_batch_size: int, verified_tokens: int | None) -> dict[int, int]:
    """The draft length for up to so many requests, halved whenever a step would verify more than `verified_tokens`.

    Drafts are nearly free only while a step is bound by reading the weights, so they get shorter under load.
    Past the last key nothing is drafted. It is empty if even a full batch can have full drafts.
    """
    if not verified_tokens or max_batch_size * (length + 1) <= verified_tokens:
        return {}
    schedule: dict[int, int] = {}
    while length:
        # The engine captures a CUDA graph for each key, so none may be larger than a batch.
        schedule.setdefault(min(max(verified_tokens // (length + 1), 1), max_batch_size), length)
        length //= 2
    return schedule


def merged(arguments: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """An engine's arguments with further ones, section by section."""
    both = {name for name, value in more.items() if isinstance(value, dict) and isinstance(arguments.get(name), dict)}
    return {**arguments, **more, **{name: merged(arguments[name], more[name]) for name in both}}
