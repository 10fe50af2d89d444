"""The scheduler: each step makes one batch of decode rows and a prefill chunk, runs it, and hands the results back.

A request is a coroutine that awaits only `Scheduler.run`, `Requeue` or `Aside`. The scheduler resumes it, as an event
loop would, until it asks for its next pass. So every running request has a job waiting when a batch is made, unless it
has stepped aside, and no event loop is needed. `source.py` does the same steps for a server.
"""

import itertools
import sys
import time
from asyncio import CancelledError
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..api.errors import ServerError
from ..speculation.cost import CostCurve
from .blocks import pages_for
from .kv_cache import Slot
from .runner import Output, Runner, Segment

T = TypeVar("T")

_SHARED_CHUNK, _SOLO_CHUNK = 64, 256  # A prefill chunk is smaller while other requests are decoding.
_GPU_CHUNK_SCALE = 8
_MEASURED_ROUNDS = 8  # One in this many whole rounds updates the costs. They are frequent, and their times are steady.


@dataclass(eq=False)
class RunnerQueue:
    runner: Runner
    cost: CostCurve
    timeout: float | None  # for one pass
    jobs: list["Job"] = field(default_factory=list)  # from the one that has waited longest
    overdue: "Future[list[Output]] | None" = None  # a pass that timed out
    promised_pages: int = 0  # to the running requests

    def pages_for(self, length: int) -> int:
        return pages_for(min(length, self.runner.max_seq_len), self.runner.page_size)

    def has_room_for(self, length: int, count: int = 1) -> bool:
        limit = self.runner.max_pages
        return limit is None or self.promised_pages + count * self.pages_for(length) <= limit

    @property
    def is_answering(self) -> bool:
        return not self.overdue or self.overdue.done()

    def check_answering(self) -> None:
        """A pass that timed out may still write to its slots, so the runner gets no work until it returns."""
        if not self.is_answering:
            raise self.timed_out()

    def timed_out(self) -> ServerError:
        return ServerError(f"The model gave no answer in {self.timeout:g} s.")


@dataclass(eq=False, slots=True)
class Job:
    """What one request is waiting for. It may take several passes."""

    queue: RunnerQueue
    slot: Slot
    segment: Segment  # the part that is still to be run
    # The prefill with the lowest `due` goes first. It is the job's length plus the tokens that the scheduler had
    # prefilled when the job arrived. So a short prompt overtakes a long one, but later ones cannot do so for ever.
    due: int
    # Whether it must wait for its turn at a round's one prefill chunk. A head catches up so cheaply that it never does.
    is_prefill: bool
    output: Output | None = None
    runs_alone: bool = False  # This is set on a prefill whose mixed batch failed, so that it is retried alone.

    def __await__(self) -> Generator["Job", None, Output]:
        yield self
        assert self.output
        return self.output


@dataclass(frozen=True)
class Requeue:
    """A request with no open session awaits this to get room for more tokens. It keeps its place in the order."""

    max_length: int

    def __await__(self) -> Generator["Requeue", None, None]:
        yield self


@dataclass(frozen=True)
class Aside:
    """A request awaits this to have slow work of its own done on a thread. Passes go on without it meanwhile."""

    work: Callable[[], object]

    def __await__(self) -> Generator["Aside", None, None]:
        yield self


@dataclass(eq=False)
class _Request:
    coroutine: Coroutine[Job | Requeue | Aside, None, Any]
    result: "Future[Any]"
    max_length: int
    arrival: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Batch:
    queue: RunnerQueue
    jobs: list[Job]
    segments: list[Segment]
    started: float = field(default_factory=time.perf_counter)

    def run(self) -> list[Output]:
        """This touches none of the scheduler's state, so it may run on another thread."""
        return self.queue.runner.run(self.segments)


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
        self._prefilled = self._whole_rounds = 0
        self._has_cancelled = False  # whether a running request may have been cancelled

    def add_runner(self, runner: Runner, cost: CostCurve, timeout: float | None = None) -> RunnerQueue:
        """Runners are served in the order added. Add the target last, so that one pass verifies every draft."""
        self._queues.append(RunnerQueue(runner, cost, timeout))
        return self._queues[-1]

    @property
    def target(self) -> RunnerQueue:
        return self._queues[-1]

    @property
    def is_short_of_pages(self) -> bool:
        """Whether some KV cache cannot hold as many full-length requests as may run."""
        return any(
            queue.runner.max_pages is not None
            and queue.runner.max_pages < self.max_running * queue.pages_for(sys.maxsize)
            and queue.pages_for(sys.maxsize) > 1
            for queue in self._queues
        )

    @property
    def has_aside(self) -> bool:
        """Whether a request will need more passes even if there is none to schedule now."""
        return bool(self._aside)

    def add(self, request: Coroutine[Any, Any, T], max_length: int = 0) -> "Future[T]":
        """Queue a request. Cancelling the future ends it before the next pass.

        It starts only when every KV cache has room for `max_length` tokens, so no pass can run out of pages.
        """
        result: Future[T] = Future()
        self._waiting[result] = _Request(request, result, max_length)
        result.add_done_callback(self._stop_waiting)
        return result

    def run(self, queue: RunnerQueue, slot: Slot, segment: Segment) -> Job:
        """Make the job that a request awaits to get a segment's output.

        The segment's tokens are added to `slot.tokens` as they are computed, except for the nodes of a tree.
        """
        queue.check_answering()
        size = len(segment.tokens)
        if slot.touched < segment.start + size:  # It is counted now, because a pass that fails takes memory too.
            slot.touched = segment.start + size
        return Job(queue, slot, segment, self._prefilled + size, segment.is_prefill and not queue.runner.is_head)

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
        prefills = [job for job in self._running if job.is_prefill]
        decoding = len(prefills) < len(self._running)
        # While requests are decoding, each round carries one prefill chunk, for the draft or for the target.
        prefill = min(prefills, key=lambda job: job.due) if prefills and (self._may_prefill or not decoding) else None
        for queue in self._queues:
            has_prefill = prefill is not None and prefill.queue is queue
            if prefill and has_prefill and prefill.runs_alone:
                ready = [prefill]
            elif not (ready := [job for job in queue.jobs if job is prefill or not job.is_prefill]):
                continue
            ends_round = queue is self._queues[-1] and ready != [prefill]
            self._may_prefill = ends_round or (self._may_prefill and not has_prefill)
            chunk = (_SHARED_CHUNK if decoding else _SOLO_CHUNK) * (_GPU_CHUNK_SCALE if queue.runner.on_gpu else 1)
            return self._batch(queue, ready, chunk)
        return None

    def finish(self, batch: Batch, outputs: list[Output]) -> None:
        for job, segment, output in zip(batch.jobs, batch.segments, outputs, strict=True):
            self._prefilled += len(segment.tokens) if job.is_prefill else 0
            # A tree's nodes are not a sequence, so another request must never take them for a prefix.
            job.slot.tokens.extend(segment.tokens[: -len(segment.parents) or None])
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
        while self._waiting and len(self._running) + len(self._aside) < self.max_running:
            request = next(iter(self._waiting.values()))
            if not all(queue.has_room_for(request.max_length) for queue in self._queues):
                break  # Later requests wait behind it, or short ones could keep a long one out for ever.
            self._promise(request, +1)
            self._resume(self._waiting.pop(request.result))

    def _take_back(self) -> None:
        for work, request in list(self._aside.items()):
            if request.result.cancelled():
                work.cancel()
                self._resume(self._aside.pop(work), CancelledError())
            elif work.done():
                self._resume(self._aside.pop(work), work.exception())

    def _promise(self, request: _Request, sign: int) -> None:
        for queue in self._queues:
            queue.promised_pages += sign * queue.pages_for(request.max_length)

    def _stop_waiting(self, result: "Future[Any]") -> None:
        self._has_cancelled |= result.cancelled()
        if request := self._waiting.pop(result, None):
            request.coroutine.close()

    def _observe_costs(self, batch: Batch) -> None:
        seconds = time.perf_counter() - batch.started
        if drafts := [segment.draft for segment in batch.segments if segment.draft]:
            self._whole_rounds += 1
            if self._whole_rounds % _MEASURED_ROUNDS != 1:
                return
            steps, drafting = [draft.steps for draft in drafts], batch.queue.runner.drafting_seconds
            cost = next(queue.cost for queue in self._queues if queue.runner is drafts[0].runner)
            cost.observe(round(sum(steps) / max(steps)), drafting / max(steps))
            seconds -= drafting
        batch.queue.cost.observe(sum([len(segment.tokens) + segment.block for segment in batch.segments]), seconds)

    def _batch(self, queue: RunnerQueue, jobs: list[Job], chunk: int) -> Batch:
        """Jobs that `max_num_tokens` has no room for stay at the front of the queue."""
        segments, room = [], self.max_num_tokens
        for job in jobs:
            size = len(job.segment.tokens)
            count = chunk if size > chunk + job.segment.logit_rows else size
            if count == size <= room:
                segments.append(job.segment)
            elif job.segment.draft:
                break
            else:
                segments.append(job.segment.split(count := min(count, room))[0])
            if not (room := room - count):
                break
        return Batch(queue, jobs[: len(segments)], segments)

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
                self._requeue(request, job.max_length)
            return
        self._promise(request, -1)

    def _requeue(self, request: _Request, max_length: int) -> None:
        self._promise(request, -1)
        request.max_length = max_length
        waiting = sorted([request, *self._waiting.values()], key=lambda each: each.arrival)
        self._waiting = {each.result: each for each in waiting}
