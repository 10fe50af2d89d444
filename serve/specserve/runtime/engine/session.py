"""Drafting, verifying and plain decoding, as segments for a runner."""

import time
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property

import numpy as np

from ..api.errors import ServerError
from ..api.tokens import Logprobs, TokenRequest, matching_prefix
from ..speculation.cost import CostCurve
from ..speculation.interfaces import Candidates, Draft, HiddenStates, PendingChain, Verdict
from ..speculation.plan import DraftPlan
from ..speculation.tree import ROOT, Tree
from .kv_cache import Slot, SlotPool
from .runner import NOT_FINITE, Drafting, Mask, Output, Row, Runner, Segment
from .scheduler import Aside, Scheduler

_CHAINS = [range(ROOT, length - 1) for length in range(33)]  # the parents of a chain of each length
_SCORED_ROWS = 64  # of a prompt in one pass. Each takes a whole row of logits.


class LocalEngine:
    plain_run = 1
    seed_fixes_text = True

    def __init__(self, runner: Runner, scheduler: Scheduler, timeout: float | None = None) -> None:
        self.vocab_size, self.max_seq_len, self.max_branches = (
            runner.vocab_size,
            runner.max_seq_len,
            runner.max_branches,
        )
        # A round that runs whole cannot stop at a doubtful token, so confidences would be of no use to it.
        self.holds_plans, self.gives_confidences = runner.is_asynchronous, not runner.is_asynchronous
        self.cost = CostCurve(seconds=0.05, knee=256 if runner.is_asynchronous else 16)
        self.runner, self.scheduler = runner, scheduler
        self.slots = SlotPool(runner, runner.idle_bytes, spare=runner.slots - scheduler.max_running)
        self.queue = scheduler.add_runner(runner, self.cost, timeout)

    def warm_up(self) -> None:
        """Prove that the model runs, and give the policy its first measurements."""
        for attempt, rows in enumerate((1, 1, 16, 8, 4, 2, 1)):
            rows = min(rows, self.max_seq_len, self.scheduler.max_num_tokens)
            started = time.perf_counter()
            self.runner.run([Segment(0, 0, [0] * rows, rows)])
            if attempt:  # The first pass also pages the weights in.
                self.cost.observe(rows, time.perf_counter() - started)
        self.runner.release(0)

    def open(self, request: TokenRequest) -> "LocalSession":
        return LocalSession(self, request)


class LocalSession:
    def __init__(self, engine: LocalEngine, request: TokenRequest) -> None:
        self._engine, self._request = engine, request
        self._slot: Slot | None = None  # It is taken at first use, because a draft model may never be called.
        self._agreed = 0  # The slot is known to match the sequence up to here.
        self._ends_banned_below = request.min_length if request.end_ids else 0
        self._penalty_start = request.penalty_start
        self._reuses_prefix, self._cached_tokens = request.options.reuse_prefix, 0

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        on_one_device = self._engine.runner.is_asynchronous and self._engine.scheduler.target.runner.is_asynchronous
        if on_one_device and plan.is_verified_whole and not self._request.constraint:
            pending = await self._catch_up(tokens, plan.max_tokens)
            return Draft([0] * pending[1].steps, (), pending)
        slot, new = self._roll_back(tokens)
        drafted: list[int] = []
        confidences: list[float] = []
        constraint = self._request.constraint
        while plan.goes_on(confidences) and not self._request.end_ids.intersection(drafted[-1:]):
            row = finite((await self._run(slot, new, Tree(), candidates=1, drafted=drafted)).rows[0])
            forced = constraint.forced([*drafted, row.token], plan.max_tokens - len(drafted) - 1) if constraint else []
            new = [row.token, *forced]
            drafted += new
            confidences += [row.candidates[0][1], *[1.0] * len(forced)]
        return Draft(drafted, confidences)

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        if rows > len(tree):
            output = await self._run(*self._roll_back(tokens), tree, count)
        else:
            assert self._slot
            output = await self._run(self._slot, (), tree, count, computed=len(tree) - rows)
        return [finite(row).candidates for row in output.rows]

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        if isinstance(proposal, PendingChain):
            return await self._verify_pending(tokens, proposal.draft)
        return await self._verify(*self._roll_back(tokens), proposal)

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        slot, new = self._roll_back(tokens)
        for _ in range(count):
            verdict = await self._verify(slot, new, Tree())
            new = verdict.tokens
            yield verdict

    async def score(self, tokens: Sequence[int], alternatives: int) -> AsyncGenerator[list[Logprobs], None]:
        """Each row's mask allows only the prompt's next token, so that is the one whose log probability it gives."""
        self._reuses_prefix = False
        slot, _ = self._roll_back(tokens)
        for start in range(0, len(tokens) - 1, _SCORED_ROWS):
            following = tokens[start + 1 : start + 1 + _SCORED_ROWS]
            masks = np.zeros((len(following), self._engine.vocab_size), np.bool_)
            masks[range(len(following)), following] = True
            given = tokens[start : start + len(following)]
            segment = Segment(slot.index, start, given, len(given), masks=list(masks), logprobs=alternatives)
            output = await self._engine.scheduler.run(self._engine.queue, slot, segment)
            yield [finite(row).logprobs for row in output.rows]

    async def _catch_up(self, tokens: Sequence[int], steps: int) -> "tuple[Slot, Drafting]":
        slot, new = self._roll_back(tokens)
        if len(new) > 2:  # After a round whose tokens were all accepted, a draft lacks two.
            new = await self._prefill(slot, new)
        if steps >= self._engine.scheduler.max_num_tokens:
            steps = self._engine.scheduler.max_num_tokens - 1
        if slot.touched < (end := len(tokens) + steps - 1):
            slot.touched = end
        return slot, Drafting(self._engine.runner, self._segment(slot, new, 1, len(tokens)), steps)

    async def _verify_pending(self, tokens: Sequence[int], chain: Draft) -> Verdict:
        (slot, new), (draft_slot, draft) = self._roll_back(tokens), chain.pending
        if len(new) > 1:
            new = await self._prefill(slot, new)
        segment = self._segment(slot, [new[0]] * (1 + draft.steps), 1 + draft.steps, len(tokens))
        segment.parents, segment.draft = _CHAINS[draft.steps], draft
        segment.logprobs = self._request.options.logprobs
        output = await self._engine.scheduler.run(self._engine.queue, slot, segment)
        drafted, accepted = output.drafted, 0
        for row in output.rows:
            if accepted == draft.steps or not row or row.token != drafted[accepted] or row.token == NOT_FINITE:
                break
            accepted += 1
        tokens = drafted[:accepted]
        slot.tokens += tokens
        draft_slot.tokens += draft.segment.tokens
        draft_slot.tokens += tokens[: draft.steps - 1]  # The draft never computed its last token.
        logprobs = () if segment.logprobs is None else [finite(each).logprobs for each in output.rows[: accepted + 1]]
        chain.tokens = drafted
        return Verdict([*tokens, finite(row).token], None, logprobs, self._cached_tokens)

    def close(self) -> None:
        if self._slot:
            self._engine.slots.release(self._slot, self._engine.queue.is_answering)

    def _roll_back(self, tokens: Sequence[int]) -> tuple[Slot, Sequence[int]]:
        """Cut the slot back to what it shares with `tokens`. Return it, and the tokens that it lacks.

        The last token is always among them, because its row gives the next one.
        """
        if self._slot is None:
            self._engine.queue.check_answering()
            slots, prefix = self._engine.slots, tokens if self._reuses_prefix else ()
            longest, salt = self._request.max_length, self._request.options.cache_salt
            self._slot = slots.borrow(longest) if self._request.is_probe else slots.acquire(prefix, longest, salt)
            self._cached_tokens = min(len(self._slot.tokens), len(tokens) - 1, len(self._request.prompt))
        cached, agreed = self._slot.tokens, self._agreed
        if len(cached) >= len(tokens) or cached[agreed:] != tokens[agreed : len(cached)]:
            # The next pass overwrites the KV of the tokens that are cut.
            del cached[agreed + matching_prefix(cached[agreed:], tokens[agreed:-1]) :]
        self._agreed = len(cached)
        return self._slot, tokens[len(cached) :]

    async def _verify(self, slot: Slot, new: Sequence[int], proposal: Tree) -> Verdict:
        """Follow the target's own choices down the tree. The first that the tree lacks is the bonus token."""
        wanted = self._request.options.logprobs
        output = await self._run(slot, new, proposal, logprobs=wanted)
        tree_start = len(slot.tokens)
        path, tokens = [ROOT], [finite(output.rows[0]).token]
        while (node := proposal.child(path[-1], tokens[-1])) is not None:
            path.append(node)
            tokens.append(finite(output.rows[1 + node]).token)
        in_place = path[1:] == list(range(len(path) - 1))  # This is always so for a chain.
        if not in_place:
            self._engine.runner.keep(slot.index, tree_start, [tree_start + node for node in path[1:]])
        slot.tokens.extend(tokens[:-1])
        states = HiddenStates(slot.index, len(slot.tokens)) if self._engine.runner.taps else None
        logprobs = () if wanted is None else [finite(output.rows[1 + node]).logprobs for node in path]
        if (constraint := self._request.constraint) and constraint.is_slow and not proposal:
            await Aside(lambda: constraint.prepare(tokens))
        return Verdict(tokens, states, logprobs, self._cached_tokens)

    async def _run(
        self,
        slot: Slot,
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
        nodes = proposal.tokens
        rows = bool(new) + len(nodes) - computed
        segment = self._segment(slot, [*new, *nodes[computed:]], rows, len(slot.tokens) + len(new))
        segment.start += computed
        segment.parents, segment.candidates, segment.logprobs = proposal.parents, candidates, logprobs
        if constraint := self._request.constraint:
            paths = [drafted] * bool(new) + [proposal.tokens_to(node) for node in range(computed, len(nodes))]
            segment.masks = [self._fitted(constraint.mask(path)) for path in paths]
        if computed and self._request.options.penalized:
            segment.cached = slot.tokens + nodes[:computed]
        return await self._engine.scheduler.run(self._engine.queue, slot, segment)

    async def _prefill(self, slot: Slot, new: Sequence[int]) -> Sequence[int]:
        """Add all but the last of `new` to the slot, and return that one."""
        await self._engine.scheduler.run(self._engine.queue, slot, self._segment(slot, new[:-1], 0, len(slot.tokens)))
        return new[-1:]

    def _segment(self, slot: Slot, tokens: Sequence[int], rows: int, length: int) -> Segment:
        """A segment that follows what the slot holds. The sequence, without any proposal, is `length` long."""
        request, cached = self._request, slot.tokens
        masks = [self._without_end_tokens] * rows if length < self._ends_banned_below and rows else ()
        segment = Segment(slot.index, len(cached), tokens, rows, (), cached, request.options, request.seed, masks)
        segment.penalty_start = self._penalty_start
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
