"""A call's deadline, and its tries: which may be repeated, where, and after how long."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from ..runtime.api.errors import DeadlineExceeded, InvalidRequest, ServerError, SpecserveError, Unavailable, brief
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
        self._end = time.monotonic() + min(seconds, 1e8)  # gRPC overflows on much more

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())


class Attempts:
    """Use it in a loop: wait for `pause`, then try inside `with next_replica()`, which swallows retryable errors.

    Every replica is tried once before a pause. `retries` is how many more times the whole list is tried.
    """

    def __init__(self, replicas: Replicas, deadline: Deadline, retries: int) -> None:
        self.replicas = replicas
        self.deadline = deadline
        self.retries = retries
        self.pause = 0.0
        self.started = False  # set once the caller has been given part of an answer
        self._tried: set[Replica] = set()
        self._rounds = 0

    @contextmanager
    def next_replica(self) -> Iterator[Replica]:
        self.replicas.check_open()
        replica, failed = self.replicas.take(self._tried), False
        try:
            try:
                yield replica
            except grpc.RpcError as error:
                raise self._translated(error, replica.url) from error
        except Unavailable:
            failed = True
            if self.started or not self._plan_another(replica):
                raise
        finally:
            self.replicas.give_back(replica, failed)

    def _plan_another(self, failed: Replica) -> bool:
        self._tried.add(failed)
        self.pause = 0.0
        if len(self._tried) == len(self.replicas.all):
            self.pause = min(_FIRST_PAUSE * 2 ** min(self._rounds, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
            self._tried.clear()
            self._rounds += 1
        return self._rounds <= self.retries and self.pause < self.deadline.remaining

    def _translated(self, error: grpc.RpcError, url: str) -> SpecserveError:
        code, details = error.code(), error.details() or ""
        if denied := denial(details):
            return denied
        if code == grpc.StatusCode.DEADLINE_EXCEEDED or not self.deadline.remaining:
            return DeadlineExceeded(
                f"{url} did not finish within {self.deadline.seconds:g} s. Raise timeout, or ask for less."
            )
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
