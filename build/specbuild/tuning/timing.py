"""Measures what rounds cost on this machine, through the engine that would serve them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np

from specserve.progress import track
from specserve.runtime.local.engine import LocalEngine, LocalSession
from specserve.runtime.local.model import Model
from specserve.runtime.local.scheduler import Scheduler

from .costs import Costs, StepCost
from .traces import Answer

BATCH = 4  # requests in the passes from which the cost under load is extrapolated
_SAMPLES, _REPEATS, _DRAFT_STEPS = 4, 3, 3

Timings = dict[tuple[int, int], list[float]]  # (requests, rows for each) -> seconds


def measured_costs(
    target: Model, drafts: Mapping[str, Model], answers: Sequence[Answer], longest: int
) -> dict[str | None, list[Costs]]:
    """For each draft, and None for prompt lookup: the costs over all timings, then those of each repeat."""
    # Attention's cost follows the context, so take contexts at even quantiles of the generated tokens.
    places = [(answer, len(answer.request.prompt) + i) for answer in answers for i in range(len(answer.tokens))]
    places.sort(key=lambda place: place[1])
    chosen = [places[(2 * n + 1) * len(places) // (2 * _SAMPLES)] for n in range(_SAMPLES)]
    models: list[tuple[str | None, Model]] = [(None, target), *drafts.items()]
    timings = asyncio.run(_time_all(dict(models), chosen, longest))
    steps = {name: _variants(measured) for name, measured in timings.items()}
    return {
        name: [Costs(ours, theirs if name else None) for ours, theirs in zip(steps[None], steps[name], strict=True)]
        for name in timings
    }


async def _time_all(
    models: Mapping[str | None, Model], places: Sequence[tuple[Answer, int]], longest: int
) -> dict[str | None, Timings]:
    scheduler = Scheduler()
    engines = {name: LocalEngine(model, scheduler) for name, model in models.items()}
    timings: dict[str | None, Timings] = {name: defaultdict(list) for name in models}
    for answer, length in track(places, "Timing this machine"):
        async with AsyncExitStack() as stack:
            probes = {}
            for name, engine in engines.items():
                tokens = answer.sequence[: max(1, min(length, engine.max_seq_len - max(longest, _DRAFT_STEPS) - 1))]
                probes[name] = _Probe([token % engine.vocab_size for token in tokens], timings[name])
                await probes[name].open(engine, answer, stack)
            # A CUDA graph is recorded over the first two passes of each shape.
            rehearsals = 2 if any(getattr(model, "on_gpu", False) for model in models.values()) else 0
            for repeat in range(-rehearsals, _REPEATS):
                for name, probe in probes.items():  # in turn, so that a drifting machine treats them alike
                    probe.recording = repeat >= 0
                    await (probe.time_drafting() if name else probe.time_verifying(longest))
                    await probe.time_batches()
    return timings


class _Probe:
    """Several sessions of one engine, all at the same context."""

    def __init__(self, tokens: list[int], timings: Timings) -> None:
        self.recording = True
        self._tokens = tokens
        self._timings = timings
        self._sessions: list[LocalSession] = []

    async def open(self, engine: LocalEngine, answer: Answer, stack: AsyncExitStack) -> None:
        for _ in range(BATCH):
            self._sessions.append(await stack.enter_async_context(engine.open(answer.request)))
            await self._verify(self._sessions[-1], rows=1)

    async def time_verifying(self, longest: int) -> None:
        for rows in range(1, longest + 2):
            await self._time((1, rows), self._verify(self._sessions[0], rows))

    async def time_drafting(self) -> None:
        await self._time((1, 1), self._sessions[0].propose(self._tokens, _DRAFT_STEPS, lambda *_: True), _DRAFT_STEPS)

    async def time_batches(self) -> None:
        for rows in (1, _DRAFT_STEPS):
            await self._time((BATCH, rows), asyncio.gather(*(self._verify(s, rows) for s in self._sessions)))

    def _verify(self, session: LocalSession, rows: int) -> Awaitable[object]:
        return session.verify(self._tokens, self._tokens[-1:] * (rows - 1))

    async def _time(self, shape: tuple[int, int], work: Awaitable[object], steps: int = 1) -> None:
        started = time.perf_counter()
        await work
        if self.recording:
            self._timings[shape].append((time.perf_counter() - started) / steps)


def _variants(timings: Timings) -> list[StepCost]:
    grids = {shape: np.reshape(seconds, (-1, _REPEATS)) for shape, seconds in timings.items()}
    typical = {shape: float(np.median(grid, axis=1).mean()) for shape, grid in grids.items()}
    repeats = [{shape: float(grid[:, n].mean()) for shape, grid in grids.items()} for n in range(_REPEATS)]
    return [_fitted(seconds) for seconds in (typical, *repeats)]


def _fitted(seconds: Mapping[tuple[int, int], float]) -> StepCost:
    """One request's curve as measured, continued at the slope that the batches show."""
    rows = sorted(count for requests, count in seconds if requests == 1)
    curve = [seconds[1, count] for count in rows]
    slope = max(0.0, seconds[BATCH, _DRAFT_STEPS] - seconds[BATCH, 1]) / (BATCH * (_DRAFT_STEPS - 1))
    alone = StepCost([*rows, rows[-1] + 1], [*curve, curve[-1] + slope])
    return replace(alone, per_request=max(0.0, seconds[BATCH, 1] - alone(BATCH)) / (BATCH - 1))
