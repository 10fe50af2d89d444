"""The prompt and the output so far, and the rules that end it."""

from ..api.results import FinishReason
from ..api.tokens import TokenChunk, TokenRequest
from .interfaces import Verdict
from .tree import Tree

_LONGEST_JUMP = 32  # Each forced token takes a mask, and other requests wait for those.


class OutputSequence:
    def __init__(self, request: TokenRequest) -> None:
        self.tokens = list(request.prompt)
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.remaining = request.max_tokens
        self.scored = 0  # how many of the prompt's log probabilities have been sent
        self._banned, self._end_ids, self.constraint = request.options.min_tokens, request.end_ids, request.constraint
        self.may_jump = request.options.logprobs is None  # A log probability needs its token's row.
        self._forced: list[int] = []  # They are in `tokens` already, and go out with the next chunk.
        # How many tokens the next round may produce. End tokens are banned for a whole round or not at all, so no
        # round may cross `min_length`.
        self.room = min(self._banned or self.remaining, self.remaining)

    def take_forced(self) -> None:
        """Add the tokens whose masks allow nothing else. The target would choose them whatever its logits were.

        So they need no verifying, and the round's drafts go on from after them.
        """
        assert self.constraint
        if forced := self.constraint.forced(most=min(self.room, _LONGEST_JUMP)):
            self._forced += self._extend(Verdict(forced))[0]

    def commit(self, verdict: Verdict, proposal: Tree) -> TokenChunk:
        kept, used = self._extend(verdict)
        report = proposal.report(verdict.tokens[:used], len(self._forced))
        if self._forced:
            kept, self._forced = self._forced + kept, []
        return TokenChunk(kept, self.finish_reason, report, verdict.logprobs[: len(kept)], (), verdict.cached_tokens)

    def _extend(self, verdict: Verdict) -> tuple[list[int], int]:
        """Return the tokens that join the sequence, and how many of the verdict's were used, with any end token."""
        kept = verdict.tokens[: self.room]
        used = len(kept)
        if not self._end_ids.isdisjoint(kept):
            used = next(count for count, token in enumerate(kept, 1) if token in self._end_ids)
            kept, self.finish_reason = kept[: used - 1], "stop"
        if self.constraint and kept:
            self.constraint.advance(kept)
            if self.constraint.is_complete:  # The end token would be forced, so no pass is spent on it.
                self.finish_reason = "stop"
        self.tokens += kept
        self.remaining -= len(kept)
        self._banned -= len(kept)
        self.room = self._banned if 0 < self._banned < self.remaining else self.remaining
        if not (self.remaining or self.finish_reason):
            self.finish_reason = "length"
        return kept, used
