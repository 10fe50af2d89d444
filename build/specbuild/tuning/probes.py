"""Times the passes of one engine at one context."""

import time
from collections.abc import Coroutine, Sequence
from typing import Any, cast

from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalSession
from specserve.runtime.speculation.interfaces import HeadSession, HiddenStates
from specserve.runtime.speculation.plan import DraftPlan
from specserve.runtime.speculation.tree import Tree

DRAFT_STEPS = 3

Timings = dict[tuple[int, int], list[float]]  # (requests, rows for each) -> seconds


class Probe:
    """Several sessions of one engine, all at the same context."""

    def __init__(self, scheduler: Scheduler, sessions: list[LocalSession], tokens: list[int], timings: Timings) -> None:
        self.recording = True
        self._scheduler, self._sessions, self._tokens, self._timings = scheduler, sessions, tokens, timings
        for session in sessions:  # The first prefills, and the others copy its KV.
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


class HeadProbe(Probe):
    """A head cannot verify, so each of its passes is a draft."""

    def __init__(
        self, target: Probe, sessions: list[LocalSession], tokens: list[int], block: int | None, timings: Timings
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
