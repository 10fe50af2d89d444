"""The servers that a client talks to, and which of them gets the next request."""

import math
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tritonclient.grpc import service_pb2_grpc

from ..runtime.api.errors import SpecserveError, Unavailable
from ..runtime.api.results import ModelInfo
from ._channel import Target, Tls, open_channel, read_targets

LOOKUP_SECONDS = 5.0

_AFTER_FAILURE_SECONDS = 1.0  # A name is looked up again if one of its replicas fails and the answer is this old.
_URGENT_SECONDS = 0.05  # A call that has no replica left to try looks again if the answer is this old.
_PATIENCE_SECONDS = 1.0  # A call waits this long for a lookup, if it has an address to try without it.
_POLL_SECONDS = 0.005
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 1.0, 4.0  # seconds


class Lookup:
    """Finds the addresses behind a name in a thread, so that a slow resolver blocks no event loop."""

    def __init__(self, target: Target, report: Callable[[Target, list[str]], None]) -> None:
        """`report` is given each answer, as HOST:PORT. A failure reports nothing, so the last answer stands."""
        self.target = target
        self.problem = "the lookup has not finished"
        self.started_at = self.finished_at = -math.inf
        self._report = report
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start_if_older(self, seconds: float) -> None:
        if not self.is_running and time.monotonic() - self.finished_at >= seconds:
            self.started_at = time.monotonic()
            self._thread = threading.Thread(target=self._run, name="specserve-lookup", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            found = socket.getaddrinfo(self.target.host, self.target.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self.problem = str(error)
        else:
            hosts = dict.fromkeys(f"[{a[0]}]" if family == socket.AF_INET6 else a[0] for family, *_, a in found)
            if hosts:
                self._report(self.target, [f"{host}:{self.target.port}" for host in hosts])
        self.finished_at = time.monotonic()


class Replica:
    def __init__(self, target: Target, address: str | None = None, lookup: Lookup | None = None) -> None:
        """A replica with a `lookup` and no `address` stands in for a name that has never been resolved."""
        self.target, self.address, self.lookup = target, address, lookup
        self.url = f"{target.url} at {address}" if address else target.url
        self.channel: Any = None
        self.stub: Any = None
        self.streams: set[Any] = set()  # those that have not ended, whether or not their callers have left
        self.models: list[ModelInfo] | None = None  # what it last said that it serves, if the gateway has asked
        self.in_flight = 0
        self.failed_at = -math.inf
        self.backoff = 0.0  # For this many seconds after `failed_at`, other replicas are preferred.

    @property
    def has_address(self) -> bool:
        return self.lookup is None or self.address is not None

    def may_serve(self, model: str | None) -> bool:
        if not model or self.models is None:
            return True
        return any(model in (info.name, info.target, *map(info.full_name, info.adapters)) for info in self.models)

    def open(self, api: Any, tls: Tls | None) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        if self.lookup and not self.address:
            raise Unavailable(f"Cannot reach {self.url}: its name has no address ({self.lookup.problem}). Check it.")
        self.channel = open_channel(api, self.target, self.address, tls)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)


class Replicas:
    """Hands out the replica with the fewest of this client's requests, and avoids one that has just failed.

    Each address behind a name is a replica. Names are looked up only while there are calls.
    """

    def __init__(self, urls: str | Sequence[str]) -> None:
        targets = read_targets(urls)
        self.url = ",".join(target.url for target in targets)
        self.closed = False
        self._lookups = {target: Lookup(target, self._replace) for target in targets if target.needs_lookup}
        # The replica that was used least recently comes first.
        self._current = [Replica(target, lookup=self._lookups.get(target)) for target in dict.fromkeys(targets)]
        self._retired: list[Replica] = []  # Their addresses are gone, but their channels may still carry streams.
        self._lock = threading.RLock()  # An abandoned stream may be garbage collected while this is held.

    def check_open(self) -> None:
        if self.closed:
            raise SpecserveError("This client is closed. Make a new one.")

    @contextmanager
    def staying_open(self) -> Iterator[None]:
        """A stream that is opened in this block cannot be missed by `close`, which would reset it."""
        with self._lock:
            self.check_open()
            yield

    def candidates(self, model: str | None = None) -> list[Replica]:
        """Every replica, except those that are known to serve only other models."""
        with self._lock:
            return [replica for replica in self._current if replica.may_serve(model)] or list(self._current)

    def lookup_pauses(self, urgent: bool = False) -> Iterator[float]:
        """Start the lookups that are due, and yield pauses to sleep for while one is worth waiting for.

        A call waits for the first lookup, for one after an idle time, and for any if it is `urgent`.
        """
        if not self._lookups:
            return
        with self._lock:
            for lookup in self._lookups.values():
                lookup.start_if_older(_URGENT_SECONDS if urgent else LOOKUP_SECONDS)
        awaited = [
            each for each in self._lookups.values() if urgent or each.started_at - each.finished_at > 2 * LOOKUP_SECONDS
        ]
        while running := [lookup for lookup in awaited if lookup.is_running]:
            is_late = all(time.monotonic() - lookup.started_at > _PATIENCE_SECONDS for lookup in running)
            if self.closed or (is_late and any(replica.has_address for replica in self.candidates())):
                return
            yield _POLL_SECONDS

    def take(self, tried: Collection[Replica], model: str | None = None) -> Replica:
        """Choose the replica for the next try, and hold it."""
        with self._lock:
            now = time.monotonic()
            replica = min(
                self.candidates(model),
                key=lambda r: (r in tried, now < r.failed_at + r.backoff, r.models is None, r.in_flight),
            )
            self._current.remove(replica)
            self._current.append(replica)
            self.hold(replica)
            return replica

    def hold(self, replica: Replica) -> None:
        """Keep the replica's channel open until it is given back."""
        with self._lock:
            replica.in_flight += 1

    def give_back(self, replica: Replica) -> None:
        with self._lock:
            replica.in_flight -= 1

    def note_success(self, replica: Replica, began_at: float) -> None:
        """A server that drains finishes its older requests, so those say nothing of whether it takes new ones."""
        with self._lock:
            if began_at > replica.failed_at:
                replica.backoff = 0.0

    def note_failure(self, replica: Replica, began_at: float, only_busy: bool = False) -> None:
        """Requests that were running together count as one failure."""
        with self._lock:
            if only_busy or began_at > replica.failed_at:
                doubled = 0.0 if only_busy else 2 * replica.backoff
                replica.backoff = min(max(doubled, _SHORTEST_BACKOFF), _LONGEST_BACKOFF)
            replica.failed_at = time.monotonic()
            if replica.lookup and not self.closed:
                replica.lookup.start_if_older(_AFTER_FAILURE_SECONDS)

    def spent_channels(self) -> list[Any]:
        """Return the channels whose address has left DNS and whose last stream has ended. The caller closes them."""
        with self._lock:
            spent = [replica for replica in self._retired if not (replica.in_flight or replica.streams)]
            self._retired = [replica for replica in self._retired if replica not in spent]
        return [replica.channel for replica in spent if replica.channel]

    def close(self) -> tuple[list[Any], list[Any]]:
        """Refuse further calls. Return every stream and every channel, for the caller to close in that order."""
        with self._lock:
            self.closed = True
            opened = [replica for replica in self._current + self._retired if replica.channel]
        return [stream for each in opened for stream in each.streams.copy()], [each.channel for each in opened]

    def _replace(self, target: Target, addresses: list[str]) -> None:
        with self._lock:
            before = {replica.address: replica for replica in self._current if replica.target == target}
            gone = [replica for address, replica in before.items() if address not in addresses]
            new = [Replica(target, address, self._lookups[target]) for address in addresses if address not in before]
            self._current = [replica for replica in self._current if replica not in gone] + new
            self._retired += gone
