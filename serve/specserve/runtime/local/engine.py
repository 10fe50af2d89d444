"""Drafting, acceptance and plain decoding over a model's logits."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager

from ..cost import CostCurve
from ..interfaces import KeepDrafting, Proposal, TokenRequest, matching_prefix
from ..sampling import Logits, Sampler
from .model import Model, Segment
from .scheduler import Scheduler
from .slots import Slot, SlotPool


class LocalEngine:
    plain_run = 1
    gives_confidences = True
    seed_fixes_text = True

    def __init__(self, model: Model, scheduler: Scheduler, timeout: float | None = None) -> None:
        self.vocab_size = model.vocab_size
        self.max_seq_len = model.max_seq_len
        self.cost = CostCurve(seconds=0.05, knee=16)
        self.pool = SlotPool(model)
        self._model = model
        self._scheduler = scheduler
        self._lane = scheduler.add_lane(model, self.cost, timeout)

    def warm_up(self) -> None:
        """Prove that the model runs, and give the draft policy its first measurements."""
        for attempt, rows in enumerate((1, 1, 16, 8, 4, 2, 1)):
            rows = min(rows, self.max_seq_len, self._scheduler.max_num_tokens)
            started = time.perf_counter()
            self._model.forward([Segment(0, 0, [0] * rows, rows)])
            if attempt:  # the first pass also faults the weights in
                self.cost.observe(rows, time.perf_counter() - started)

    @asynccontextmanager
    async def open(self, request: TokenRequest) -> AsyncIterator["LocalSession"]:
        session = LocalSession(self, request)
        try:
            yield session
        finally:
            if session.slot:
                self.pool.release(session.slot)

    def acquire(self, tokens: Sequence[int]) -> Slot:
        self._lane.check_answering()
        return self.pool.acquire(tokens)

    async def forward(self, slot: Slot, tokens: list[int], logit_rows: int) -> Logits:
        return await self._scheduler.forward(self._lane, slot, tokens, logit_rows)


class LocalSession:
    def __init__(self, engine: LocalEngine, request: TokenRequest) -> None:
        self.slot: Slot | None = None  # taken at first use: the policy may never call a draft
        self._engine = engine
        self._sampler = Sampler(request, engine.vocab_size)
        self._reuse_prefix = request.options.reuse_prefix
        self._settled = 0  # the slot is known to agree with the sequence up to here

    async def propose(self, tokens: Sequence[int], count: int, keep_drafting: KeepDrafting) -> Proposal:
        self._catch_up(tokens)
        drafted: list[int] = []
        confidences: list[float] = []
        while len(drafted) < count:
            (logits,) = await self._logits(drafted, rows=1)
            token, confidence = self._sampler.choose_with_confidence(logits, drafted)
            drafted.append(token)
            confidences.append(confidence)
            if not keep_drafting(token, confidence):
                break
        return Proposal(drafted, confidences)

    async def verify(self, tokens: Sequence[int], proposal: Sequence[int]) -> list[int]:
        """Make the target's own choice at each position, up to the first that differs from the draft's."""
        self._catch_up(tokens)
        produced: list[int] = []
        rows = await self._logits(proposal, rows=len(proposal) + 1)
        for logits, drafted in zip(rows, [*proposal, None], strict=True):
            produced.append(self._sampler.choose(logits, produced))
            if produced[-1] != drafted:
                break
        return produced

    async def stream(self, tokens: Sequence[int], count: int) -> AsyncGenerator[list[int], None]:
        self._catch_up(tokens)
        for _ in range(count):
            (logits,) = await self._logits((), rows=1)
            produced = [self._sampler.choose(logits)]
            self._sampler.extend(produced)
            yield produced

    def _catch_up(self, tokens: Sequence[int]) -> None:
        self._sampler.extend(tokens[len(self._sampler.tokens) :])

    async def _logits(self, pending: Sequence[int], rows: int) -> Logits:
        """Logits for the last `rows` positions of the sequence with `pending` after it."""
        tokens = self._sampler.tokens
        if self.slot is None:
            self.slot = self._engine.acquire(tokens if self._reuse_prefix else ())
        # Rejected drafts are rolled back by forgetting them; the next pass overwrites their KV.
        start = min(self._settled, len(tokens) - 1)
        tail = [*tokens[start:], *pending]
        cached = min(matching_prefix(self.slot.tokens[start:], tail), len(tail) - rows)
        del self.slot.tokens[start + cached :]
        logits = await self._engine.forward(self.slot, tail[cached:], rows)
        self._settled = len(tokens)
        return logits
