"""A call's deadline and its retries: which errors allow another try, on which replica, and after how long."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from ..runtime.api.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    ServerError,
    SpecserveError,
    Unavailable,
    brief,
)
from ._protocol import denial
from ._replicas import Replica, Replicas

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Deadline:
    def __init__(self, seconds: float) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 < seconds < math.inf:
            raise InvalidRequest(
                f"timeout is {brief(seconds)}, but must be a positive number of seconds.", param="timeout"
            )
        self.seconds = seconds
        self._end = time.monotonic() + min(seconds, 1e8)  # A much longer timeout overflows in gRPC.

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())


class Attempts:
    """In a loop, sleep through `pauses()`, then try inside `with next_replica()`, which swallows retryable errors.

    Every replica is tried once before a pause. `retries` is how many more times the whole list is tried.
    """

    def __init__(self, replicas: Replicas, deadline: Deadline, retries: int, model: str | None = None) -> None:
        """With `model`, replicas that are known to serve only others are left out."""
        self.replicas = replicas
        self.deadline = deadline
        self.retries = retries
        self.started = False  # Once the caller has been given part of an answer, no retry is possible.
        self._model = model
        self._pause = 0.0
        self._failures: dict[Replica, SpecserveError] = {}  # since the last pause
        self._passes = 0  # how many times every replica has been tried

    def pauses(self) -> Iterator[float]:
        """Yield the seconds to sleep before the next try, for backoff and then for any lookup of a name."""
        if self._pause:
            yield self._pause
        for pause in self.replicas.lookup_pauses(urgent=bool(self._pause)):
            if not self.deadline.remaining:
                raise DeadlineExceeded(
                    f"Looking up {self.replicas.url} did not finish within {self.deadline.seconds:g} s. "
                    "Check the name and the resolver, or raise timeout."
                )
            yield pause

    @contextmanager
    def next_replica(self) -> Iterator[Replica]:
        self.replicas.check_open()
        replica, began_at = self.replicas.take(self._failures, self._model), time.monotonic()
        try:
            with self.translating(replica):
                yield replica
        except SpecserveError as error:
            if not (isinstance(error, Unavailable) or _lacks_model(error)):
                raise
            self.replicas.note_failure(replica, began_at, only_busy=isinstance(error, Overloaded))
            if self.started:
                raise
            self._plan_another(replica, error)
        else:
            self.replicas.note_success(replica, began_at)
        finally:
            self.replicas.give_back(replica)

    @contextmanager
    def translating(self, replica: Replica) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translated(error, replica.url) from error
        except TimeoutError:
            raise self._too_late(replica.url) from None

    def _plan_another(self, failed: Replica, error: SpecserveError) -> None:
        """Set the pause before the next try. If there is to be none, raise the most informative of the errors."""
        self._failures[failed], self._pause = error, 0.0
        best = max(reversed(self._failures.values()), key=_progress)
        if all(replica in self._failures for replica in self.replicas.candidates(self._model)):
            if _lacks_model(best):
                raise best
            self._pause = min(_FIRST_PAUSE * 2 ** min(self._passes, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
            self._failures.clear()
            self._passes += 1
        if self._passes > self.retries or self._pause >= self.deadline.remaining:
            raise best

    def _translated(self, error: grpc.RpcError, url: str) -> SpecserveError:
        code, details = error.code(), error.details() or ""
        if denied := denial(details):
            return denied
        if code == grpc.StatusCode.DEADLINE_EXCEEDED or not self.deadline.remaining:
            return self._too_late(url)
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Unavailable(
                f"Cannot reach {url} ({details}). Check that `specserve serve` is running, that this is its gRPC port, "
                "and that the two agree on TLS."
            )
        if code == grpc.StatusCode.NOT_FOUND:
            return InvalidRequest(
                f"{details}. Check model=, or leave it out if the server holds only one.", param="model"
            )
        return ServerError(f"{url} answered {code.name}: {details}")

    def _too_late(self, url: str) -> DeadlineExceeded:
        return DeadlineExceeded(
            f"{url} did not finish within {self.deadline.seconds:g} s. Raise timeout, or ask for less."
        )


def _lacks_model(error: SpecserveError) -> bool:
    return isinstance(error, InvalidRequest) and error.param == "model"


def _progress(error: SpecserveError) -> tuple[bool, bool, bool]:
    """Rank an error by how close its replica came to serving the call."""
    was_reached = not isinstance(error.__cause__, grpc.RpcError)
    return isinstance(error, Overloaded), isinstance(error, Unavailable), was_reached
