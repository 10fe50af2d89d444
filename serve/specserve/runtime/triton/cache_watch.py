"""Samples the in-process KV caches for the metrics, so that a round pays nothing for them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..engine.blocks import CacheUsage

_SAMPLE_SECONDS = 0.2


class CacheWatch:
    def __init__(self, report: Callable[[str, CacheUsage], None]) -> None:
        self._report = report
        self._caches: dict[str, Callable[[], CacheUsage]] = {}
        self._requests = 0
        self._is_due = False

    def add(self, role: str, usage: Callable[[], CacheUsage]) -> None:
        self._caches[role] = usage
        self._report(role, usage())

    @contextmanager
    def request(self) -> Iterator[None]:
        """Sample for the length of the block, and then until every slot has been given back."""
        self._requests += 1
        self._schedule()
        try:
            yield
        finally:
            self._requests -= 1

    def close(self) -> None:
        self._caches = {}

    def _schedule(self) -> None:
        if self._caches and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._sample)

    def _sample(self) -> None:
        self._is_due = False
        usages = {role: usage() for role, usage in self._caches.items()}
        # A cancelled request keeps its slot until the pass that is running has ended.
        if self._requests or any(usage.running for usage in usages.values()):
            self._schedule()
        for role, usage in usages.items():
            self._report(role, usage)
