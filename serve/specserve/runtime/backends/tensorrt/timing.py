"""Measures an engine's steps from its answers, leaving out any that had to wait. `budget.py` prices the waiting."""

import threading
import time

from ...speculation.cost import CostCurve

_MOST_OVERHEAD = 0.75  # of a call. Its overhead is an estimate, which may exceed the whole call on a fast machine.
_in_flight: list["StepTimer"] = []  # to all engines, since those on one GPU delay each other
_observing = threading.Lock()  # Calls are timed on the threads that make them.


class StepTimer:
    """Times one call.

    A call to a busy engine waits for the step that is running, and perhaps for its turn, so its first answer measures
    nothing. Nor does any answer that came while another engine was using the same GPU.
    """

    def __init__(self, cost: CostCurve, rows: int, replicas: int, starts_slowly: bool) -> None:
        assert cost.budget
        self._cost, self._budget, self._rows, self._replicas = cost, cost.budget, rows, replicas
        self._is_first, self._started = True, time.perf_counter()
        rivals = self._rivals()
        for other in rivals:
            other._is_spoiled = True
        self._is_spoiled: bool = starts_slowly or bool(rivals) or any(other._cost is cost for other in _in_flight)
        _in_flight.append(self)

    def observe(self, steps: int) -> None:
        """An answer has come, which took this many steps."""
        now = time.perf_counter()
        if not self._is_spoiled:
            seconds = now - self._started
            if self._is_first:
                seconds -= min(self._budget.context_seconds + self._budget.host_seconds, _MOST_OVERHEAD * seconds)
            others = 0 if self._is_first and steps == 1 else self._rows_beside()
            with _observing:
                self._cost.observe_sparingly(self._rows + others * self._replicas, seconds / steps, now)
        self._is_first, self._started, self._is_spoiled = False, now, bool(self._rivals())

    def close(self) -> None:
        if self in _in_flight:
            _in_flight.remove(self)

    def _rivals(self) -> list["StepTimer"]:
        gpus = self._budget.gpus
        return [other for other in _in_flight if other._cost is not self._cost and gpus & other._budget.gpus]

    def _rows_beside(self) -> int:
        """Other calls count as one row each, because most of those with drafts are waiting for a later step."""
        return sum(other._cost is self._cost for other in _in_flight) - 1
