"""The prompt and the output so far, and the rules that end it."""

import functools

from ..api.results import DraftNode, DraftSource, FinishReason, Round
from ..api.tokens import TokenChunk, TokenRequest
from .interfaces import Verdict
from .tree import ROOT, Tree

_LONGEST_JUMP = 32  # Each forced token takes a mask, and other requests wait for those.
_chain = functools.cache(Round)  # There are few different ones, and finding one is faster than making it.


class OutputSequence:
    def __init__(self, request: TokenRequest) -> None:
        self.tokens = list(request.prompt)
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.remaining = request.max_tokens
        self._banned, self._end_ids, self._constraint = request.options.min_tokens, request.end_ids, request.constraint
        self._forced: list[int] = []  # They are in `tokens` already, and go out with the next chunk.
        # How many tokens the next round may produce. End tokens are banned for a whole round or not at all, so no
        # round may cross `min_length`.
        self.room = min(self._banned or self.remaining, self.remaining)

    def take_forced(self) -> None:
        """Add the tokens whose masks allow nothing else. The target would choose them whatever its logits were.

        So they need no verifying, and the round's drafts go on from after them.
        """
        assert self._constraint
        if forced := self._constraint.forced(most=min(self.room, _LONGEST_JUMP)):
            self._forced += self._extend(Verdict(forced))[0]

    def commit(self, verdict: Verdict, proposal: Tree) -> TokenChunk:
        kept, used = self._extend(verdict)
        forced, self._forced = self._forced, []
        path = proposal.path(verdict.tokens[:used]) if proposal.nodes else []
        verified = _round(proposal, path, len(forced)) if proposal.nodes or forced else None
        return self._chunk(verdict, forced + kept, verified)

    def commit_chain(self, verdict: Verdict, source: DraftSource, drafted: int) -> TokenChunk:
        kept, used = self._extend(verdict)
        return self._chunk(verdict, kept, _chain(source, drafted, min(used, len(verdict.tokens) - 1)))

    def _chunk(self, verdict: Verdict, tokens: list[int], verified: Round | None) -> TokenChunk:
        logprobs = verdict.logprobs[: len(tokens)]
        return TokenChunk(tokens, self.finish_reason, verified, logprobs, (), verdict.cached_tokens)

    def _extend(self, verdict: Verdict) -> tuple[list[int], int]:
        """Return the tokens that join the sequence, and how many of the verdict's were used, with any end token."""
        kept = verdict.tokens[: self.room]
        used = len(kept)
        if not self._end_ids.isdisjoint(kept):
            used = next(count for count, token in enumerate(kept, 1) if token in self._end_ids)
            kept, self.finish_reason = kept[: used - 1], "stop"
        if self._constraint and kept:
            self._constraint.advance(kept)
            if self._constraint.is_complete:  # The end token would be forced, so no pass is spent on it.
                self.finish_reason = "stop"
        self.tokens += kept
        self.remaining -= len(kept)
        self._banned -= len(kept)
        self.room = self._banned if 0 < self._banned < self.remaining else self.remaining
        if not (self.remaining or self.finish_reason):
            self.finish_reason = "length"
        return kept, used


def _round(proposal: Tree, path: list[int], forced: int) -> Round:
    """The forced tokens are reported as a chain that the proposal hangs from."""
    nodes = [DraftNode(ROOT + index, "grammar", True) for index in range(forced)]
    nodes += [DraftNode(node.parent + forced, node.source, index in path) for index, node in enumerate(proposal.nodes)]
    source = nodes[path[-1] + forced if path else 0].source
    is_plain = all(node.parent == ROOT + index and node.source == source for index, node in enumerate(nodes))
    return Round(source, len(nodes), forced + len(path), tree=() if is_plain else tuple(nodes))
