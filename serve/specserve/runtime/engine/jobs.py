"""What a request can wait for from the scheduler, and the batches that those jobs become."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..api.errors import ServerError
from ..speculation.cost import CostCurve
from .blocks import BlockManager, Slot
from .runner import Output, Runner, Segment


@dataclass(eq=False)
class RunnerQueue:
    runner: Runner
    blocks: BlockManager
    cost: CostCurve
    timeout: float | None  # for one pass
    jobs: list["Job"] = field(default_factory=list)  # from the one that has waited longest
    overdue: "Future[list[Output]] | None" = None  # a pass that timed out

    def check_answering(self) -> None:
        """A pass that timed out may still write to its pages, so the runner gets no work until it returns."""
        if self.overdue and not self.overdue.done():
            raise self.timed_out()

    def timed_out(self) -> ServerError:
        return ServerError(f"The model gave no answer in {self.timeout:g} s.")


@dataclass(eq=False, slots=True)
class Job:
    """What one request is waiting for. It may take several passes."""

    queue: RunnerQueue
    slot: Slot
    segment: Segment  # the part that is still to be run
    # Whether it must wait for its turn at a round's one prefill chunk. A head catches up so cheaply that it never does.
    is_prefill: bool = False
    # The prefill with the lowest `due` goes first. It is the job's length plus the tokens that the scheduler had
    # prefilled when the job arrived. So a short prompt overtakes a long one, but later ones cannot do so for ever.
    due: int = 0
    output: Output | None = None
    runs_alone: bool = False  # This is set on a prefill whose mixed batch failed, so that it is retried alone.

    def __await__(self) -> Generator["Job", None, Output]:
        yield self
        assert self.output
        return self.output


@dataclass(frozen=True)
class Aside:
    """A request awaits this to have slow work of its own done on a thread. Passes go on without it meanwhile."""

    work: Callable[[], object]

    def __await__(self) -> Generator["Aside", None, None]:
        yield self


@dataclass(slots=True)
class Batch:
    queue: RunnerQueue
    jobs: list[Job]
    segments: list[Segment]
    started: float = field(default_factory=time.perf_counter)

    def run(self) -> list[Output]:
        """This touches none of the scheduler's state, so it may run on another thread."""
        return self.queue.runner.run(self.segments)
