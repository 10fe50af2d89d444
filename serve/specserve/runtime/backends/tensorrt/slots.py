"""Admits requests to the engines, by the slots of the batch and by the tokens of each KV cache.

Between a request's calls its blocks are only cached, so an engine evicts them for any other request. If the running
requests did not all fit, each round would prefill some of them again. So each claims the tokens that it will soon have.

Triton spreads requests over the public model's instances without regard to their load. With a fixed share each,
requests would wait in one instance while another's stood empty. So all instances keep their claims in one file.
"""

import asyncio
import fcntl
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.01


class Pool(NamedTuple):
    """One engine's KV cache."""

    tokens: int
    max_seq_len: int


class _Entry(NamedTuple):
    arrived: float  # Every process of a machine has the same monotonic clock.
    instance: int
    tokens: int
    is_running: bool


class Claim(NamedTuple):
    """One request's place, whether it is running or waiting."""

    name: str
    arrived: float


class SharedSlots:
    def __init__(
        self,
        total: int,
        most: int,
        pools: Sequence[Pool] = (),
        folder: Path | None = None,
        on_waiting: Callable[[int], None] = lambda _: None,
    ) -> None:
        """This instance takes up to `most` of the `total` slots. It shares them and the pools through the folder.

        `on_waiting` is told how many of this instance's requests are waiting.
        """
        self._file = os.open(folder / "slots", os.O_RDWR | os.O_CREAT, 0o600) if folder else None
        self._entries: dict[str, _Entry] = {}
        self._total, self._most, self._pools, self._on_waiting = total, most, pools, on_waiting
        self._names = map(f"{os.getpid()}-{id(self)}-{{}}".format, itertools.count())
        self._waiting: dict[Claim, asyncio.Future[None]] = {}
        self._poll: asyncio.TimerHandle | None = None
        on_waiting(0)

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        claim = Claim(next(self._names), time.monotonic())
        try:
            yield claim
        finally:
            self._waiting.pop(claim, None)
            with self._updating() as entries:
                entries.pop(claim.name, None)

    async def reserve(self, claim: Claim, tokens: int) -> None:
        """Return once the request may run until it is `tokens` long.

        A running request that finds no room to grow gives up what it has, so that the others can finish. It then waits
        ahead of all that arrived after it.
        """
        with self._updating() as entries:
            was_running = entries.pop(claim.name, None) is not None
            running = [entry.tokens for entry in entries.values() if entry.is_running]
            goes_on = was_running and self._fit([*running, tokens])
            entries[claim.name] = _Entry(claim.arrived, os.getpid(), tokens, goes_on)
            if goes_on:
                return
            admitted = self._waiting[claim] = asyncio.get_running_loop().create_future()
        await admitted

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    @contextmanager
    def _updating(self) -> Iterator[dict[str, _Entry]]:
        """Give every instance's claims to change, and then admit those of ours whose turn has come."""
        with self._locked() as entries:
            yield entries
            due = self._due(entries) if self._waiting else set()
            for claim in [claim for claim in self._waiting if claim.name in due]:
                entries[claim.name] = entries[claim.name]._replace(is_running=True)
                if not (admitted := self._waiting.pop(claim)).done():
                    admitted.set_result(None)
        self._on_waiting(len(self._waiting))
        if self._waiting and self._file is not None and not self._poll:  # Nothing tells us of another's changes.
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._poll = None
        with self._updating():
            pass

    def _due(self, entries: dict[str, _Entry]) -> set[str]:
        """The waiting requests that fit, in the order of their arrival. Small ones never pass a large one."""
        running = [entry.tokens for entry in entries.values() if entry.is_running]
        held = Counter(entry.instance for entry in entries.values() if entry.is_running)
        due = set()
        for entry, name in sorted((entry, name) for name, entry in entries.items() if not entry.is_running):
            if held[entry.instance] < self._most:
                running.append(entry.tokens)
                if len(running) > self._total or not self._fit(running):
                    break
                held[entry.instance] += 1
                due.add(name)
        return due

    def _fit(self, claims: list[int]) -> bool:
        """A request that is alone always runs, so none can wait for ever."""
        return len(claims) == 1 or all(
            sum(min(tokens, pool.max_seq_len) for tokens in claims) <= pool.tokens for pool in self._pools
        )

    @contextmanager
    def _locked(self) -> Iterator[dict[str, _Entry]]:
        if self._file is None:
            yield self._entries
            return
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            stored = os.pread(self._file, os.fstat(self._file).st_size, 0)
            entries = {name: _Entry(*fields) for name, fields in json.loads(stored or "{}").items()}
            before = entries.copy()
            yield entries
            if entries != before:
                os.pwrite(self._file, json.dumps(entries).encode().ljust(len(stored)), 0)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
