"""Measures what rounds cost on this machine, through the engine that would serve them."""

import time
from collections import defaultdict
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, cast

import numpy as np

from specserve.cli.progress import track
from specserve.runtime.engine.head_session import HeadEngine
from specserve.runtime.engine.runner import Runner, pages_for
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine, LocalSession
from specserve.runtime.speculation.interfaces import HeadSession, HiddenStates
from specserve.runtime.speculation.policy import DraftPlan
from specserve.runtime.speculation.tree import Tree

from ..errors import RecipeError
from .costs import Costs, StepCost
from .traces import Answer

DRAFT_STEPS = 3
Timings = dict[tuple[int, int], list[float]]  # (requests, rows for each) -> seconds
BATCH = 4  # requests in the passes from which the cost under load is extrapolated
_SAMPLES, _REPEATS = 4, 3
_TREE_ROWS = (12, 16, 24)


def measured_costs(
    target: Runner, drafts: Mapping[str, Runner], answers: Sequence[Answer], longest: int
) -> dict[str | None, list[Costs]]:
    """For each draft, and None for prompt lookup: the costs over all timings, then those of each repeat."""
    # Attention's cost follows the context, so take contexts at even quantiles of the generated tokens.
    places = [(answer, len(answer.request.prompt) + i) for answer in answers for i in range(len(answer.tokens))]
    places.sort(key=lambda place: place[1])
    chosen = [places[(2 * n + 1) * len(places) // (2 * _SAMPLES)] for n in range(_SAMPLES)]
    runners: dict[str | None, Runner] = {None: target} | dict(drafts)
    timings = _time_all(runners, chosen, longest)
    steps = {name: _variants(measured, runners[name].is_head) for name, measured in timings.items()}
    return {
        name: [
            Costs(ours, theirs if name else None, 0.0, runners[name].block_tokens)
            for ours, theirs in zip(steps[None], steps[name], strict=True)
        ]
        for name in timings
    }


def _time_all(
    runners: Mapping[str | None, Runner], places: Sequence[tuple[Answer, int]], longest: int
) -> dict[str | None, Timings]:
    scheduler = Scheduler(max_running=BATCH)
    engines = {
        name: (HeadEngine if runner.is_head else LocalEngine)(runner, scheduler) for name, runner in runners.items()
    }
    timings: dict[str | None, Timings] = {name: defaultdict(list) for name in runners}
    sizes = list(range(1, longest + 2))
    if runners[None].max_branches > 1:  # A tree may have more nodes than any chain.
        sizes += [rows for rows in _TREE_ROWS if sizes[-1] < rows < runners[None].max_seq_len]
    most_rows = max(sizes[-1], DRAFT_STEPS + 1)
    longest_sequence = max(length for _, length in places) + most_rows
    for name, engine in engines.items():
        pages = pages_for(min(longest_sequence, engine.max_seq_len), engine.runner.page_size)
        if engine.runner.slots < BATCH or engine.blocks.capacity < BATCH * pages:
            raise RecipeError(
                f"tune times {BATCH} requests at once, but the KV cache of {name or 'the target'} has no room for that "
                f"many on this GPU. Lower max_seq_len, which is {engine.max_seq_len}, or use shorter prompts."
            )
    # A CUDA graph is recorded over the first two passes of each shape.
    rehearsals = 2 if any(runner.on_gpu for runner in runners.values()) else 0
    for answer, length in track(places, "Timing this machine"):
        with ExitStack() as stack:
            timers: dict[str | None, _Timer] = {}
            for name, engine in engines.items():
                tokens = answer.sequence[: max(1, min(length, engine.max_seq_len - most_rows))]
                request = replace(answer.request, end_ids=frozenset())  # An end token would cut a draft short.
                sessions = [stack.enter_context(closing(engine.open(request))) for _ in range(BATCH)]
                if isinstance(engine, HeadEngine):
                    block = longest if engine.runner.block_tokens else None
                    timers[name] = _HeadTimer(timers[None], sessions, tokens, block, timings[name])
                else:
                    timers[name] = _Timer(scheduler, sessions, [t % engine.vocab_size for t in tokens], timings[name])
            for repeat in range(-rehearsals, _REPEATS):
                for name, timer in timers.items():  # They take turns, so that a drifting machine treats them alike.
                    timer.recording = repeat >= 0
                    timer.time_drafting() if name else timer.time_verifying(sizes)
                    timer.time_batches()
    return timings


def _variants(timings: Timings, of_head: bool) -> list[StepCost]:
    grids = {shape: np.reshape(seconds, (-1, _REPEATS)) for shape, seconds in timings.items()}
    typical = {shape: float(np.median(grid, axis=1).mean()) for shape, grid in grids.items()}
    repeats = [{shape: float(grid[:, n].mean()) for shape, grid in grids.items()} for n in range(_REPEATS)]
    return [(_by_requests if of_head else _fitted)(seconds) for seconds in (typical, *repeats)]


def _by_requests(seconds: Mapping[tuple[int, int], float]) -> StepCost:
    """A head's step always has the same rows for each request, so its cost is given by requests alone."""
    return StepCost((1, 2), (seconds[1, 1],) * 2, max(0.0, seconds[BATCH, 1] - seconds[1, 1]) / (BATCH - 1))


def _fitted(seconds: Mapping[tuple[int, int], float]) -> StepCost:
    """One request's curve as measured, continued at the slope that the batches show."""
    rows = sorted(count for requests, count in seconds if requests == 1)
    curve = [seconds[1, count] for count in rows]
    slope = max(0.0, seconds[BATCH, DRAFT_STEPS] - seconds[BATCH, 1]) / (BATCH * (DRAFT_STEPS - 1))
    alone = StepCost([*rows, rows[-1] + 1], [*curve, curve[-1] + slope])
    return replace(alone, per_request=max(0.0, seconds[BATCH, 1] - alone(BATCH)) / (BATCH - 1))


class _Timer:
    """Several sessions of one engine, all at the same context."""

    def __init__(self, scheduler: Scheduler, sessions: list[LocalSession], tokens: list[int], timings: Timings) -> None:
        self.recording = True
        self._scheduler, self._sessions, self._tokens, self._timings = scheduler, sessions, tokens, timings
        for session in sessions:  # The first prefills, and the others copy its KV.
            session.unsettled = 1  # Each pass computes the last token again, so a recurrent state must not absorb it.
            (self.first_result,) = scheduler.complete(self._pass(session, rows=1))

    def time_verifying(self, sizes: Sequence[int]) -> None:
        for rows in sizes:
            self._time(rows, [self._pass(self._sessions[0], rows)])

    def time_drafting(self) -> None:
        self._time(1, [self._sessions[0].draft(self._tokens, DraftPlan(DRAFT_STEPS))], steps=DRAFT_STEPS)

    def time_batches(self) -> None:
        for rows in (1, DRAFT_STEPS):
            self._time(rows, [self._pass(session, rows) for session in self._sessions])

    def _pass(self, session: LocalSession, rows: int) -> Coroutine[Any, Any, Any]:
        chain = Tree()
        chain.add_chain(self._tokens[-1:] * (rows - 1), "model", [1.0] * rows)
        return session.verify(self._tokens, chain)

    def _time(self, rows: int, requests: Sequence[Coroutine[Any, Any, object]], steps: int = 1) -> None:
        started = time.perf_counter()
        self._scheduler.complete(*requests)
        if self.recording:
            self._timings[len(requests), rows].append((time.perf_counter() - started) / steps)


class _HeadTimer(_Timer):
    """A head cannot verify, so each of its passes is a draft."""

    def __init__(
        self, target: _Timer, sessions: list[LocalSession], tokens: list[int], block: int | None, timings: Timings
    ) -> None:
        """`block` is how many tokens to ask for, if the head drafts them in one step."""
        self._plan, self._steps = (DraftPlan(block), 1) if block else (DraftPlan(DRAFT_STEPS), DRAFT_STEPS)
        tokens = tokens if tokens[1:] else tokens * 2  # A head needs the states of one token before the last.
        for session in sessions:
            cast(HeadSession, session).follow(HiddenStates(target.first_result.hidden_states.pages, len(tokens) - 1))
        super().__init__(target._scheduler, sessions, tokens, timings)

    def time_drafting(self) -> None:
        self._time(1, [self._pass(self._sessions[0], 1)], self._steps)

    def time_batches(self) -> None:
        self._time(1, [self._pass(session, 1) for session in self._sessions], self._steps)

    def _pass(self, session: LocalSession, rows: int) -> Coroutine[Any, Any, Any]:
        return session.draft(self._tokens, self._plan)
