"""The scheduler: each step makes one batch of decode rows and a prefill chunk, runs it, and hands the results back.

A request is a coroutine that awaits only `Scheduler.run`, `Preempted` or `Aside`. The scheduler resumes it, as an event
loop would, until it asks for its next pass. So every running request has a job waiting when a batch is made, unless it
has stepped aside, and no event loop is needed. `driver.py` does the same steps for a server.

A request is admitted when the target's KV cache has room for its prompt, and takes further pages as it grows. Many
clients ask for as many tokens as fit and then stop early, so reserving them all would leave the cache mostly empty. If
the pages run out, the request that arrived last is preempted: it gives its pages back, and waits for its turn again.
"""

import itertools
import sys
import time
from asyncio import CancelledError
from collections.abc import Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..api.errors import ServerError
from ..api.tokens import TokenRequest
from ..speculation.interfaces import Preempted
from .blocks import Slot
from .jobs import Aside, Batch, Job, RunnerQueue
from .runner import Output, Segment

T = TypeVar("T")

_SHARED_CHUNK, _SOLO_CHUNK = 64, 256  # A prefill chunk is smaller while other requests are decoding.
_GPU_CHUNK_SCALE = 8
_MEASURED_ROUNDS = 16  # Passes that include a draft are frequent and steady, so one in this many updates the costs.


@dataclass(eq=False)
class _Request:
    coroutine: Coroutine[Job | Preempted | Aside, None, Any]
    result: "Future[Any]"
    asked: TokenRequest | None
    tokens: Sequence[int]  # the sequence that it will start or resume from
    arrival: int = field(default_factory=itertools.count().__next__)


class Scheduler:
    def __init__(self, max_running: int, max_num_tokens: int | None = None) -> None:
        self.max_num_tokens = max_num_tokens or sys.maxsize  # in one pass
        self.max_running = max_running
        self._queues: list[RunnerQueue] = []
        self._waiting: dict[Future[Any], _Request] = {}  # in order of arrival
        self._running: dict[Job, _Request] = {}
        self._aside: dict[Future[object], _Request] = {}
        self._aside_thread = ThreadPoolExecutor(1, thread_name_prefix="aside")
        self._may_prefill = True  # It is false once this round has had its prefill chunk.
        self._prefilled = self._drafted_passes = 0
        self._has_cancelled = False  # whether a running request may have been cancelled
        # After a preemption, admitting another request would only cause the next one, so admission waits for an end.
        self._is_full = False

    def add_queue(self, queue: RunnerQueue) -> None:
        """Runners are served in the order added. Add the target last, so that one pass verifies every draft."""
        self._queues.append(queue)
        self.max_running = min(self.max_running, queue.runner.slots)

    @property
    def target(self) -> RunnerQueue:
        return self._queues[-1]

    @property
    def has_aside(self) -> bool:
        """Whether a request will need more passes even if there is none to schedule now."""
        return bool(self._aside)

    def add(self, request: Coroutine[Any, Any, T], asked: TokenRequest | None = None) -> "Future[T]":
        """Queue a request, which waits for room for the prompt of `asked`. Cancel the future to end it."""
        result: Future[T] = Future()
        self._waiting[result] = _Request(request, result, asked, asked.prompt if asked else ())
        result.add_done_callback(self._stop_waiting)
        return result

    def run(self, queue: RunnerQueue, slot: Slot, segment: Segment) -> Job:
        """Make the job that a request awaits to get a segment's output.

        The segment's tokens are added to `slot.tokens` as they are computed, except for the nodes of a tree.
        """
        queue.check_answering()
        if not segment.draft and segment.is_prefill and not queue.runner.is_head:
            return Job(queue, slot, segment, True, self._prefilled + len(segment.tokens))
        return Job(queue, slot, segment)

    def step(self) -> bool:
        """Run one pass on this thread. Return False if there was no work."""
        if (batch := self.schedule()) is None:
            return bool(self._aside and wait(self._aside, return_when=FIRST_COMPLETED))
        try:
            outputs = batch.run()
        except Exception as error:
            self.fail(batch, error)
        else:
            self.finish(batch, outputs)
        return True

    def complete(self, *requests: Coroutine[Any, Any, T]) -> list[T]:
        """Step until these requests have ended, and return their results."""
        results = [self.add(request) for request in requests]
        while self.step():
            pass
        return [result.result() for result in results]

    def schedule(self) -> Batch | None:
        """Choose the next pass. It must be finished or failed before another is chosen."""
        self._admit()
        while self._running:
            prefill, decoding = self._next_prefill()
            queue, jobs, segments = self._choose(prefill, decoding)
            if jobs and self._allocate(queue, jobs, segments):
                if queue is self._queues[-1] and (len(jobs) > 1 or not jobs[0].is_prefill):
                    self._may_prefill = True  # This pass ends a round.
                elif prefill in jobs:
                    self._may_prefill = False
                return Batch(queue, jobs, segments)
            self._admit()
        return None

    def finish(self, batch: Batch, outputs: list[Output]) -> None:
        for job, segment, output in zip(batch.jobs, batch.segments, outputs, strict=True):
            job.queue.blocks.record(job.slot, segment)
            if job.is_prefill:
                self._prefilled += len(segment.tokens)
                job.queue.blocks.publish(job.slot)
            if job.output:
                output = Output(job.output.rows + output.rows)
            job.output = output
            if segment is job.segment:
                self._resume(self._take(job))
            else:
                job.segment = job.segment.split(len(segment.tokens))[1]
                job.is_prefill = job.is_prefill and job.segment.is_prefill
                job.queue.jobs.append(job.queue.jobs.pop(job.queue.jobs.index(job)))
        self._observe_costs(batch)

    def fail(self, batch: Batch, error: BaseException) -> None:
        """A mixed batch is tried again in two parts, so that a prompt that runs out of memory fails alone."""
        prefill = next((job for job in batch.jobs if job.is_prefill), None)
        if prefill and len(batch.jobs) > 1:
            prefill.runs_alone = True
        else:
            self.abort(batch.jobs, error)

    def abort(self, jobs: list[Job], error: BaseException) -> None:
        """Raise the error in each job's request, which may catch it and go on."""
        for job in list(jobs):
            if not isinstance(error, Preempted):  # A pass that timed out may still be changing the state.
                job.queue.blocks.lose_state(job.slot)
            self._resume(self._take(job), error)

    def cancel_all(self) -> None:
        for request in (*self._waiting.values(), *self._running.values(), *self._aside.values()):
            request.result.cancel()
        self._admit()

    def _admit(self) -> None:
        """End the requests that were cancelled, take back those that stepped aside, and start waiting ones."""
        if self._aside:
            self._take_back()
        if self._has_cancelled:
            self._has_cancelled = False
            for job in [job for job, request in self._running.items() if request.result.cancelled()]:
                self._resume(self._take(job), CancelledError())
        while self._waiting and (running := len(self._running) + len(self._aside)) < self.max_running:
            request = next(iter(self._waiting.values()))
            if running and not self._has_room(request):
                break  # Later requests wait behind it, or short ones could keep a long one out for ever.
            self._resume(self._waiting.pop(request.result))

    def _has_room(self, request: _Request) -> bool:
        return not self._is_full and (not request.asked or self.target.blocks.has_room(request.asked, request.tokens))

    def _preempt(self) -> None:
        job = max(self._running, key=lambda job: self._running[job].arrival)
        if len(self._running) + len(self._aside) > 1:
            self.abort([job], Preempted())
        else:
            self.abort([job], ServerError("The request does not fit in the KV cache. Send a shorter one."))

    def _choose(self, prefill: Job | None, decoding: bool) -> tuple[RunnerQueue, list[Job], list[Segment]]:
        """The first runner that has work, with its waiting decode rows and perhaps a prefill chunk."""
        for queue in self._queues:
            if prefill and prefill.queue is queue and prefill.runs_alone:
                jobs = [prefill]
            elif not (jobs := [job for job in queue.jobs if job is prefill or not job.is_prefill]):
                continue
            chunk = (_SHARED_CHUNK if decoding else _SOLO_CHUNK) * (_GPU_CHUNK_SCALE if queue.runner.on_gpu else 1)
            segments = self._segments(jobs, chunk)
            return queue, jobs[: len(segments)], segments
        return self.target, [], []

    def _next_prefill(self) -> tuple[Job | None, bool]:
        """The prefill whose turn it is, and whether any request is decoding.

        While requests are decoding, each round carries one prefill chunk, for the draft or for the target.
        """
        while prefills := [job for job in self._running if job.is_prefill]:
            decoding = len(prefills) < len(self._running)
            if decoding and not self._may_prefill:
                break
            job = min(prefills, key=lambda job: job.due)
            try:
                _skip_cached(job)
            except Exception as error:  # The runner has failed to copy a page.
                self.abort([job], error)
            else:
                if job.is_prefill:
                    return job, decoding
        return None, True

    def _segments(self, jobs: list[Job], chunk: int) -> list[Segment]:
        """Jobs that `max_num_tokens` has no room for get no segment, and stay at the front of the queue."""
        segments, room = [], self.max_num_tokens
        for job in jobs:
            segment = job.segment
            for stop in job.slot.stops:
                if segment.start < stop < segment.tree_start:
                    segment = segment.split(stop - segment.start)[0]
            count = size = len(segment.tokens)
            if size > chunk or size > room:
                count = min(chunk if size > chunk + segment.logit_rows else size, room)
                if not count or (count < size and segment.draft):
                    break
                segment = segment.split(count)[0] if count < size else segment
            segments.append(segment)
            room -= count
        return segments

    def _allocate(self, queue: RunnerQueue, jobs: list[Job], segments: list[Segment]) -> bool:
        """Give each segment its pages. Return False if a request had to be preempted or failed instead."""
        for job, segment in zip(jobs, segments, strict=True):
            try:
                fits = queue.blocks.allocate(job.slot, segment.start, segment.start + len(segment.tokens))
            except Exception as error:  # The runner has failed to copy a page.
                self.abort([job], error)
                return False
            if not fits:
                self._preempt()
                return False
            segment.pages = job.slot.pages
        return True

    def _take_back(self) -> None:
        for work, request in list(self._aside.items()):
            if request.result.cancelled():
                work.cancel()
                self._resume(self._aside.pop(work), CancelledError())
            elif work.done():
                self._resume(self._aside.pop(work), work.exception())

    def _stop_waiting(self, result: "Future[Any]") -> None:
        self._has_cancelled |= result.cancelled()
        if request := self._waiting.pop(result, None):
            request.coroutine.close()

    def _observe_costs(self, batch: Batch) -> None:
        seconds = time.perf_counter() - batch.started
        if drafts := [segment.draft for segment in batch.segments if segment.draft]:
            self._drafted_passes += 1
            if self._drafted_passes % _MEASURED_ROUNDS != 1:
                return
            steps, drafting = [draft.steps for draft in drafts], batch.queue.runner.drafting_seconds
            cost = next(queue.cost for queue in self._queues if queue.runner is drafts[0].runner)
            cost.observe(round(sum(steps) / max(steps)), drafting / max(steps))
            seconds -= drafting
        batch.queue.cost.observe(sum([len(segment.tokens) + segment.block for segment in batch.segments]), seconds)

    def _take(self, job: Job) -> _Request:
        job.queue.jobs.remove(job)
        return self._running.pop(job)

    def _resume(self, request: _Request, error: BaseException | None = None) -> None:
        """Run a request until it asks for another pass, or ends."""
        if self._has_cancelled and request.result.cancelled():
            error = CancelledError()
        try:
            job = request.coroutine.throw(error) if error else request.coroutine.send(None)
        except CancelledError:
            request.result.cancel()
        except StopIteration as stop:
            request.result.set_result(stop.value)
        except Exception as failure:
            if not request.result.cancelled():
                request.result.set_exception(failure)
        else:
            if isinstance(job, Job):
                job.queue.jobs.append(job)
                self._running[job] = request
            elif isinstance(job, Aside):
                self._aside[self._aside_thread.submit(job.work)] = request
            else:
                self._requeue(request, job.tokens)
            return
        self._is_full = False

    def _requeue(self, request: _Request, tokens: Sequence[int]) -> None:
        """A preempted request keeps its place in the order of arrival."""
        request.tokens, self._is_full = tokens, True
        waiting = sorted([request, *self._waiting.values()], key=lambda each: each.arrival)
        self._waiting = {each.result: each for each in waiting}


def _skip_cached(job: Job) -> None:
    """Leave out what other requests have computed while this one waited. So a burst prefills its common prompt once."""
    segment = job.segment
    if job.slot.reads_cache:
        tokens = [*job.slot.tokens, *segment.tokens[: -max(segment.logit_rows, 1)]]
        if skipped := job.queue.blocks.reuse(job.slot, tokens):
            job.segment = segment.split(skipped)[1]
            job.is_prefill = job.segment.is_prefill
