"""Drafting, verifying and plain decoding, as segments for a runner."""

import sys
import time
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property, partial

import numpy as np

from ..api.errors import ServerError
from ..api.tokens import Logprobs, TokenRequest, matching_prefix
from ..speculation.cost import CostCurve
from ..speculation.interfaces import Candidates, Draft, HiddenStates, PendingChain, Verdict
from ..speculation.policy import DraftPlan
from ..speculation.tree import ROOT, Tree
from .blocks import BlockManager
from .jobs import Aside, RunnerQueue
from .runner import NOT_FINITE, Drafting, Mask, Output, Row, Runner, Segment
from .scheduler import Scheduler

_CHAINS = [range(ROOT, length - 1) for length in range(33)]  # the parents of a chain of each length
_SCORED_ROWS = 64  # of a prompt in one pass. Each takes a whole row of logits.


class LocalEngine:
    plain_run = 1
    seed_fixes_text = True

    def __init__(
        self, runner: Runner, scheduler: Scheduler, timeout: float | None = None, kv_tokens: int = sys.maxsize
    ) -> None:
        """`timeout` is for one pass, and `kv_tokens` is the most that its KV cache may hold."""
        self.runner, self.scheduler, self.blocks = runner, scheduler, BlockManager(runner, kv_tokens)
        self.vocab_size, self.max_branches = runner.vocab_size, runner.max_branches
        self.max_seq_len, self.draft_context = self.blocks.max_seq_len, runner.draft_context
        # A draft that stays on the device cannot stop at a doubtful token, so confidences would be of no use to it.
        self.holds_plans, self.gives_confidences = runner.is_asynchronous, not runner.is_asynchronous
        self.cost = CostCurve(seconds=0.05, knee=256 if runner.is_asynchronous else 16)
        self.queue = RunnerQueue(runner, self.blocks, self.cost, timeout)
        scheduler.add_queue(self.queue)

    def warm_up(self) -> None:
        """Prove that the model runs, and give the policy its first measurements. No request may have run yet."""
        for attempt, rows in enumerate((1, 1, 16, 8, 4, 2, 1)):
            rows = min(rows, self.max_seq_len, self.scheduler.max_num_tokens)
            started = time.perf_counter()
            self.runner.run([Segment(0, 0, [0] * rows, rows)])
            if attempt:  # The first pass also pages the weights in.
                self.cost.observe(rows, time.perf_counter() - started)

    def open(self, request: TokenRequest) -> "LocalSession":
        return LocalSession(self, request)


class LocalSession:
    unsettled = 0  # So many of the sequence's last tokens, up to 32, may yet be changed by a later call.

    def __init__(self, engine: LocalEngine, request: TokenRequest) -> None:
        self._engine, self._request = engine, request
        self._slot = engine.blocks.open(request)
        self._submit = partial(engine.scheduler.run, engine.queue, self._slot)
        self._is_new = True  # It takes no pages until its first call, because a draft model may never be called.
        if engine.queue is not engine.scheduler.target:
            self._slot.expected = 0
        self._agreed = 0  # The slot is known to match the sequence up to here.
        self._ends_banned_below = request.min_length if request.end_ids else 0
        self._penalty_start = request.penalty_start
        # A mask depends on the tokens before it, so under a grammar the host must see each token as it is drafted.
        on_one_device = engine.runner.is_asynchronous and engine.scheduler.target.runner.is_asynchronous
        self._may_defer = on_one_device and not request.constraint

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        new = self._roll_back(tokens)
        if self._may_defer and plan.is_verified_whole:
            if len(new) > 2:  # After a round whose tokens were all accepted, a draft lacks two.
                new = await self._prefill(new)
            if deferred := self._deferred(new, len(tokens), plan.max_tokens):
                return deferred
        drafted: list[int] = []
        confidences: list[float] = []
        constraint = self._request.constraint
        while plan.goes_on(confidences) and not self._request.end_ids.intersection(drafted[-1:]):
            row = finite((await self._run(new, Tree(), candidates=1, drafted=drafted)).rows[0])
            forced = constraint.forced([*drafted, row.token], plan.max_tokens - len(drafted) - 1) if constraint else []
            new = [row.token, *forced]
            drafted += new
            confidences += [row.candidates[0][1], *[1.0] * len(forced)]
        return Draft(drafted, confidences)

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        if rows > len(tree):
            output = await self._run(self._roll_back(tokens), tree, count)
        else:
            output = await self._run((), tree, count, computed=len(tree) - rows)
        return [finite(row).candidates for row in output.rows]

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        new = self._roll_back(tokens)
        if not isinstance(proposal, PendingChain):
            return await self._verify(new, proposal)
        # This pass first runs the draft's steps on the device, and so fills in the chain's tokens.
        draft, slot = proposal.draft, self._slot
        draft_slot, drafting = draft.pending
        if len(new) > 1:
            new = await self._prefill(new)
        steps = drafting.steps
        segment = self._segment([new[0]] * (1 + steps), 1 + steps, len(tokens))
        segment.parents, segment.draft, segment.logprobs = _CHAINS[steps], drafting, self._request.options.logprobs
        output = await self._submit(segment)
        draft.tokens = drafted = output.drafted
        accepted = 0
        for row in output.rows:
            if accepted == steps or not row or row.token != drafted[accepted] or row.token == NOT_FINITE:
                break
            accepted += 1
        path = drafted[:accepted]
        slot.tokens += path
        draft_slot.tokens += drafting.segment.tokens
        draft_slot.tokens += path[: steps - 1]  # The draft never computed its last token.
        logprobs = () if segment.logprobs is None else [finite(each).logprobs for each in output.rows[: accepted + 1]]
        return Verdict([*path, finite(row).token], None, logprobs, slot.reused)

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        new = self._roll_back(tokens)
        for _ in range(count):
            verdict = await self._verify(new, Tree())
            new = verdict.tokens
            yield verdict

    async def score(self, tokens: Sequence[int], alternatives: int) -> AsyncGenerator[list[Logprobs], None]:
        """Each row's mask allows only the prompt's next token, so that is the one whose log probability it gives."""
        for start in range(0, len(tokens) - 1, _SCORED_ROWS):
            following = tokens[start + 1 : start + 1 + _SCORED_ROWS]
            masks = np.zeros((len(following), self._engine.vocab_size), np.bool_)
            masks[range(len(following)), following] = True
            given = tokens[start : start + len(following)]
            segment = Segment(self._slot.index, start, given, len(given), masks=list(masks), is_scoring=True)
            segment.logprobs = alternatives
            yield [finite(row).logprobs for row in (await self._submit(segment)).rows]

    def close(self) -> None:
        self._engine.blocks.close(self._slot)

    def _roll_back(self, tokens: Sequence[int]) -> Sequence[int]:
        """Cut the slot back to what it shares with `tokens`, and return the tokens that it lacks.

        The last token is always among them, because its row gives the next one.
        """
        if self._is_new:
            self._engine.queue.check_answering()
            self._is_new, self._slot.expected = False, len(tokens)
            self._engine.blocks.reuse(self._slot, tokens[:-1])
        cached, agreed = self._slot.tokens, self._agreed
        if len(cached) >= len(tokens) or cached[agreed:] != tokens[agreed : len(cached)]:
            # The next pass overwrites the KV of the tokens that are cut.
            del cached[agreed + matching_prefix(cached[agreed:], tokens[agreed:-1]) :]
            if len(cached) < self._slot.absorbed:
                self._engine.blocks.lose_state(self._slot)
                self._engine.blocks.reuse(self._slot, tokens[:-1])
        self._agreed = max(0, min(len(cached), len(tokens) - self.unsettled))
        return tokens[len(cached) :]

    def _deferred(self, new: Sequence[int], length: int, steps: int) -> Draft | None:
        """A draft whose steps the target's pass will run. Without pages for them all, it goes step by step instead."""
        engine, slot = self._engine, self._slot
        if steps >= engine.scheduler.max_num_tokens:
            steps = engine.scheduler.max_num_tokens - 1
        engine.queue.check_answering()
        if not engine.blocks.allocate(slot, len(slot.tokens), length + steps - 1):
            return None
        segment = self._segment(new, 1, length)
        segment.pages = slot.pages
        return Draft([0] * steps, (), (slot, Drafting(engine.runner, segment, steps)))

    async def _verify(self, new: Sequence[int], proposal: Tree) -> Verdict:
        """Follow the target's own choices down the tree. The first that the tree lacks is the bonus token."""
        slot, wanted = self._slot, self._request.options.logprobs
        output = await self._run(new, proposal, logprobs=wanted)
        tree_start = len(slot.tokens)
        path, tokens = [ROOT], [finite(output.rows[0]).token]
        while (node := proposal.child(path[-1], tokens[-1])) is not None:
            path.append(node)
            tokens.append(finite(output.rows[1 + node]).token)
        in_place = path[1:] == list(range(len(path) - 1))  # This is always so for a chain.
        if not in_place:
            self._engine.runner.keep(slot.index, slot.pages, tree_start, [tree_start + node for node in path[1:]])
        slot.tokens.extend(tokens[:-1])
        states = HiddenStates(slot.pages, len(slot.tokens)) if self._engine.runner.taps else None
        logprobs = () if wanted is None else [finite(output.rows[1 + node]).logprobs for node in path]
        if (constraint := self._request.constraint) and constraint.is_slow and not proposal:
            await Aside(lambda: constraint.prepare(tokens))
        return Verdict(tokens, states, logprobs, slot.reused)

    async def _run(
        self,
        new: Sequence[int],
        proposal: Tree,
        candidates: int = 0,
        computed: int = 0,
        logprobs: int | None = None,
        drafted: Sequence[int] = (),
    ) -> Output:
        """Add `new` and then the proposal to the slot, apart from the nodes that are `computed` already.

        Return a row for the last new token, if there is one, and for each node that is added. The last tokens before
        the proposal may be `drafted` ones, which are not part of the output yet.
        """
        slot, nodes = self._slot, proposal.tokens
        rows = bool(new) + len(nodes) - computed
        segment = self._segment([*new, *nodes[computed:]], rows, len(slot.tokens) + len(new))
        segment.start += computed
        segment.parents, segment.candidates, segment.logprobs = proposal.parents, candidates, logprobs
        segment.settled = segment.tree_start - len(drafted) - self.unsettled
        if constraint := self._request.constraint:
            paths = [drafted] * bool(new) + [proposal.tokens_to(node) for node in range(computed, len(nodes))]
            segment.masks = [self._fitted(constraint.mask(path)) for path in paths]
        if computed and self._request.options.penalized:
            segment.cached = slot.tokens + nodes[:computed]
        return await self._submit(segment)

    async def _prefill(self, new: Sequence[int]) -> Sequence[int]:
        """Add all but the last of `new` to the slot, and return that one."""
        await self._submit(self._segment(new[:-1], 0, len(self._slot.tokens)))
        return new[-1:]

    def _segment(self, tokens: Sequence[int], rows: int, length: int) -> Segment:
        """A segment that follows what the slot holds. The sequence, without any proposal, is `length` long."""
        request, cached = self._request, self._slot.tokens
        masks = [self._without_end_tokens] * rows if length < self._ends_banned_below and rows else ()
        segment = Segment(self._slot.index, len(cached), tokens, rows, (), cached, request.options, request.seed, masks)
        segment.penalty_start, segment.omitted = self._penalty_start, request.omitted
        return segment

    def _fitted(self, mask: Mask) -> Mask | None:
        """A draft's vocabulary may be padded otherwise than the target's, or lack every token that is allowed."""
        size = self._engine.vocab_size
        if len(mask) == size:
            return mask
        fitted = np.pad(mask[:size], (0, max(0, size - len(mask))))
        return fitted if fitted.any() else None

    @cached_property
    def _without_end_tokens(self) -> Mask:
        return np.isin(np.arange(self._engine.vocab_size), list(self._request.end_ids), invert=True)


def finite(row: Row | None) -> Row:
    if row is None or row.token == NOT_FINITE:
        raise ServerError("The model's logits are not finite. Check its weights, or use bfloat16 or float32.")
    return row
