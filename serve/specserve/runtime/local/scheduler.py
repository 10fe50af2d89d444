"""Runs the forward passes of a target and its draft, one at a time, with requests batched."""

import asyncio
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from ..cost import CostCurve
from ..errors import ServerError
from ..sampling import Logits
from .model import Model, Segment
from .slots import Slot

# A longer job is a prompt. It is read in chunks: small ones while other requests wait their turn.
_DECODE_ROWS, _SHARED_CHUNK, _SOLO_CHUNK = 16, 64, 256


@dataclass(eq=False)
class Lane:
    """One model's queue."""

    model: Model
    cost: CostCurve
    timeout: float | None  # for one pass
    jobs: list["_Job"] = field(default_factory=list)
    overdue: "Future[list[Logits]] | None" = None

    def check_answering(self) -> None:
        """A pass that was given up may yet write to its slots, so nothing else may until it ends."""
        if self.overdue and not self.overdue.done():
            raise ServerError(f"The model gave no answer in {self.timeout:g} s.")


@dataclass(eq=False)
class _Job:
    slot: Slot
    tokens: list[int]  # still to be read
    logit_rows: int
    result: "asyncio.Future[Logits]"
    # When it would be read if it had the engine to itself, counted in prompt tokens. Serving the
    # earliest lets a short prompt pass a long one, and still cannot hold a long one back for ever.
    due: int
    logits: list[Logits] = field(default_factory=list)  # from earlier passes, if its rows did not fit in one

    @property
    def is_prompt(self) -> bool:
        return len(self.tokens) > self.logit_rows + _DECODE_ROWS

    def segment(self, chunk: int, room: int) -> Segment:
        whole = len(self.tokens) <= chunk + self.logit_rows
        tokens = self.tokens[: min(len(self.tokens) if whole else chunk, room)]
        return Segment(self.slot.index, len(self.slot.tokens), tokens, max(1, self.wanted_rows(len(tokens))))

    def wanted_rows(self, count: int) -> int:
        """For how many of the next `count` tokens the caller wants logits."""
        return max(0, min(count, self.logit_rows - (len(self.tokens) - count)))


class Scheduler:
    """Decode steps of all waiting requests share a pass, and take turns with chunks of prompts.

    Lanes are served in the order in which they were added. With the draft first, all requests
    finish drafting before the target runs, so that one pass verifies them all.
    """

    def __init__(self, max_num_tokens: int | None = None) -> None:
        self.max_num_tokens = max_num_tokens or sys.maxsize  # in one pass
        self.chunk_scale = 1  # a GPU is better used by larger chunks of prompts
        self._lanes: list[Lane] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="forward")
        self._pump: asyncio.Task[None] | None = None
        self._running: list[_Job] = []
        self._pass_over = asyncio.Event()
        self._prompts_turn = True
        self._prompt_tokens = 0

    def add_lane(self, model: Model, cost: CostCurve, timeout: float | None = None) -> Lane:
        self._lanes.append(Lane(model, cost, timeout))
        return self._lanes[-1]

    async def forward(self, lane: Lane, slot: Slot, tokens: list[int], logit_rows: int) -> Logits:
        """Append `tokens` to the slot and return the logits of the last `logit_rows` of them."""
        lane.check_answering()
        job = _Job(
            slot, tokens, logit_rows, asyncio.get_running_loop().create_future(), self._prompt_tokens + len(tokens)
        )
        lane.jobs.append(job)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        try:
            return await job.result
        except asyncio.CancelledError:
            if job in lane.jobs:
                lane.jobs.remove(job)
            if job in self._running:  # the slot must not change hands while a pass writes to it
                await self._pass_over.wait()
            raise

    async def _run(self) -> None:
        while any(lane.jobs for lane in self._lanes):
            lane, jobs, chunk = self._next_pass()
            segments = self._fitting(jobs, chunk)
            self._running = jobs[: len(segments)]
            started = time.perf_counter()
            self._pass_over.clear()
            try:
                logits = await self._pass(lane, segments)
            except Exception as error:
                self._fail(lane, error)
                continue
            else:
                self._advance(lane, segments, logits)
            finally:
                self._running = []
                self._pass_over.set()
            # Let the woken requests sample and queue their next jobs, so that they stay in one batch.
            await asyncio.sleep(0)
            lane.cost.observe(sum(len(s.tokens) for s in segments), time.perf_counter() - started)

    async def _pass(self, lane: Lane, segments: list[Segment]) -> list[Logits]:
        work = self._thread.submit(lane.model.forward, segments)
        result = asyncio.wrap_future(work)
        timer = lane.timeout and asyncio.get_running_loop().call_later(lane.timeout, result.cancel)
        try:
            return await result
        except asyncio.CancelledError:
            if not timer or asyncio.get_running_loop().time() < timer.when() - 0.05:
                raise
        finally:
            if timer:
                timer.cancel()
        # The thread cannot be stopped, so the other model gets a new one.
        lane.overdue, self._thread = work, ThreadPoolExecutor(1, thread_name_prefix="forward")
        self._running = list(lane.jobs)
        lane.check_answering()
        raise ServerError("The model answered too late.")

    def _next_pass(self) -> tuple[Lane, list[_Job], int]:
        prompts = [(lane, job) for lane in self._lanes for job in lane.jobs if job.is_prompt]
        decoding = [lane for lane in self._lanes if any(not job.is_prompt for job in lane.jobs)]
        if prompts and (self._prompts_turn or not decoding):
            self._prompts_turn = False
            lane, job = min(prompts, key=lambda waiting: waiting[1].due)
            chunk = min(self.chunk_scale * (_SHARED_CHUNK if decoding else _SOLO_CHUNK), self.max_num_tokens)
            self._prompt_tokens += min(chunk, len(job.tokens))
            return lane, [job], chunk
        lane = decoding[0]
        if lane is self._lanes[-1]:
            self._prompts_turn = True
        return lane, [job for job in lane.jobs if not job.is_prompt], _DECODE_ROWS

    def _fitting(self, jobs: Sequence[_Job], chunk: int) -> list[Segment]:
        """Segments of as many of the first jobs as one pass has room for. The rest go first in the next."""
        segments, room = [], self.max_num_tokens
        for job in jobs:
            if not room:
                break
            segments.append(job.segment(chunk, room))
            room -= len(segments[-1].tokens)
        return segments

    def _advance(self, lane: Lane, segments: Sequence[Segment], logits: Sequence[Logits]) -> None:
        for job, segment, rows in zip(self._running, segments, logits, strict=True):
            job.slot.tokens.extend(segment.tokens)
            job.slot.touched = max(job.slot.touched, len(job.slot.tokens))
            if job.wanted_rows(len(segment.tokens)):
                job.logits.append(rows)
            job.tokens = job.tokens[len(segment.tokens) :]
            if not job.tokens and not job.result.done():
                lane.jobs.remove(job)
                job.result.set_result(np.concatenate(job.logits) if job.logits[1:] else rows)

    def _fail(self, lane: Lane, error: Exception) -> None:
        for job in self._running:
            if not job.result.done():
                lane.jobs.remove(job)
                job.result.set_exception(error)
