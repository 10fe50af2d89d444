"""A trained head's drafts, as segments for its runner.

Entry n of a head's KV cache is made from token n and the target's hidden states at token n - 1, and entry 0 is empty.
An entry therefore depends only on the tokens up to its own, so pages and prefix reuse work as for any model.

EAGLE-3 and MTP draft further from their own states. Those entries are given as the nodes of a tree, each in a later
pass than its parent. A slot never keeps them, so the next round makes them again from the target's states. DFlash
drafts a whole block in the pass that catches up.
"""

import sys
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from ..api.tokens import TokenRequest
from ..speculation.interfaces import Draft, HiddenStates
from ..speculation.policy import DraftPlan
from ..speculation.tree import ROOT
from .runner import Output, Segment
from .session import LocalEngine, LocalSession, finite

Guess = tuple[int, float]  # a token and its confidence

# A grammar may add tokens that the target has not computed yet. A chain is drafted past at most this many of them.
_LONGEST_GAP = 4
_WARM_UP_ROWS = (2, 2, 128, 32, 8, 4, 2)


class HeadEngine(LocalEngine):
    def warm_up(self) -> None:
        """The target must first compute some hidden states."""
        target = self.scheduler.target
        most = min(self.max_seq_len, target.blocks.max_seq_len)
        longest = min(max(_WARM_UP_ROWS), most - 1, self.scheduler.max_num_tokens)
        target.runner.run([Segment(0, 0, [0] * longest, 1)])
        for attempt, rows in enumerate(_WARM_UP_ROWS):
            rows = min(rows, longest)
            block = min(self.runner.block_tokens or 0, most - rows)
            segment = Segment(0, 0, [0] * rows, int(rows > 1), block=block * (rows > 1))
            started = time.perf_counter()
            self.runner.run([segment])
            if attempt:
                self.cost.observe(rows + block, time.perf_counter() - started)

    def open(self, request: TokenRequest) -> "LocalHeadSession":
        return LocalHeadSession(self, request)


class LocalHeadSession(LocalSession):
    _states: HiddenStates | None = None

    def follow(self, states: HiddenStates) -> None:
        self._states = states

    def reach(self, length: int) -> int:
        if self._states is None:
            return 0
        gap, block = length - 1 - self._states.length, self._engine.runner.block_tokens
        return block - gap if block else sys.maxsize * (gap <= _LONGEST_GAP)

    def can_expand(self, length: int) -> bool:
        return self._states is not None and self._states.length == length - 1

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        drafted: list[int] = []
        confidences: list[float] = []
        async with aclosing(self.guesses(tokens, plan.max_tokens)) as guesses:
            async for token, confidence in guesses:
                drafted.append(token)
                confidences.append(confidence)
                if token in self._request.end_ids or not plan.goes_on(confidences):
                    break
        return Draft(drafted, confidences)

    async def guesses(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Guess, None]:
        """Yield up to `count` tokens. A pass runs only when the token that needs it is asked for."""
        if (count := min(count, self.reach(len(tokens)))) < 1:
            return
        assert self._states
        known = self._states.length + 1
        new = self._roll_back(tokens if known == len(tokens) else tokens[:known])
        unseen = list(tokens[known:])
        if self._engine.runner.block_tokens:
            for guess in await self._block(new, len(unseen), count):
                yield guess
            return
        drafted: list[int] = []
        nodes: list[int] = []  # the tokens that have had a pass on the head's own states
        constraint = self._request.constraint
        while len(drafted) < count:
            if constraint and (forced := constraint.forced(drafted, 1)):
                guess = forced[0], 1.0
            else:
                waiting = [*unseen, *drafted][len(nodes) :]
                if new:
                    output, new = await self._step(new, (), None if waiting else drafted), ()
                for left, token in zip(reversed(range(len(waiting))), waiting, strict=True):
                    nodes.append(token)
                    output = await self._step([token], nodes, None if left else drafted)
                guess = finite(output.rows[0]).candidates[0]
            drafted.append(guess[0])
            yield guess

    async def _step(self, new: Sequence[int], nodes: Sequence[int], after: Sequence[int] | None) -> Output:
        """Add `new`, which is the last of `nodes` if there are any. Choose the token `after` a draft, unless None."""
        rows = int(after is not None or not nodes)  # A runner keeps the feature only of an entry that has a row.
        segment = self._segment(new, rows, len(self._slot.tokens) + (0 if nodes else len(new)))
        if nodes:
            segment.start += len(nodes) - 1
            segment.parents = range(ROOT, len(nodes) - 1)
            segment.cached = [*self._slot.tokens, *nodes] if self._request.options.penalized else ()
        if after is not None and (constraint := self._request.constraint):
            segment.masks = [self._fitted(constraint.mask(after))]
        return await self._send(segment)

    async def _block(self, new: Sequence[int], skipped: int, count: int) -> list[Guess]:
        """Under a grammar only the first token is masked, since the others are chosen without knowing it."""
        segment = self._segment(new, skipped + count, len(self._slot.tokens) + len(new))
        segment.block, segment.logit_rows = segment.logit_rows, 1
        if constraint := self._request.constraint:
            first = self._fitted(constraint.mask(()))
            segment.masks = [first if row == skipped else None for row in range(segment.block)]
        return [finite(row).candidates[0] for row in (await self._send(segment)).rows[skipped:]]

    async def _send(self, segment: Segment) -> Output:
        segment.candidates = 1
        return await self._submit(segment)

    def _segment(self, tokens: Sequence[int], rows: int, length: int) -> Segment:
        assert self._states
        segment = super()._segment(tokens, rows, length)
        segment.target_pages = self._states.pages
        return segment
