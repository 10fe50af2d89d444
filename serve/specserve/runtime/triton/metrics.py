"""Prometheus metrics, on Triton's own endpoint.

Each update is a call into Triton, so a request keeps a tally and reports it once, when it ends.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..api.results import Chunk, Round
from ..engine.blocks import CacheUsage

OUTCOMES = (
    "stop",
    "length",
    "tool_calls",
    "invalid_request",
    "overloaded",
    "unavailable",
    "deadline_exceeded",
    "cancelled",
    "server_error",
)
FAMILIES = {
    "requests_total": ("COUNTER", "Requests that have ended, by outcome."),
    "prompt_tokens_total": ("COUNTER", "Tokens in the prompts of requests that began to answer."),
    "completion_tokens_total": ("COUNTER", "Tokens generated."),
    "time_to_first_token_seconds": ("HISTOGRAM", "From a request's arrival to its first token."),
    "time_per_token_seconds": ("HISTOGRAM", "A request's mean time for a token after its first chunk."),
    "draft_tokens_total": ("COUNTER", "Tokens proposed, by source and position on their branch."),
    "accepted_tokens_total": ("COUNTER", "Proposed tokens that the target kept, by source and position."),
    "rounds_total": ("COUNTER", "Steps of the target, by source and number of tokens proposed."),
    "draft_fallbacks_total": ("COUNTER", "Requests that went on without the draft model because it failed."),
    "running_requests": ("GAUGE", "Requests that are being answered."),
    "queue_depth": ("GAUGE", "Requests that wait for their turn."),
    "kv_cache_used_tokens": ("GAUGE", "Tokens in a KV cache, by role and by whether their request is running or idle."),
    "kv_cache_capacity_tokens": ("GAUGE", "Tokens that a KV cache can hold, by role."),
}
_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0]
_SAMPLE_SECONDS = 0.2


class Tally:
    """What one choice of a request has done so far."""

    def __init__(self, arrived: float | None = None) -> None:
        self.arrived = arrived or time.monotonic()
        self.first = self.last = 0.0
        self.prompt_tokens = self.first_tokens = self.tokens = 0
        # Each key is a metric's name, a draft source, and the name and value of one more label.
        self._drafts: Counter[tuple[str, str, str, int]] = Counter()
        self._chains: Counter[Round | None] = Counter()  # Equal ones are counted together. None is a plain step.
        self.finish_reason = ""

    def add(self, chunk: Chunk) -> None:
        self.last = time.monotonic()
        if not self.first:
            self.first, self.first_tokens, self.prompt_tokens = (
                self.last,
                len(chunk.token_ids),
                chunk.prompt_tokens or 0,
            )
        self.tokens += len(chunk.token_ids)
        if chunk.round and chunk.round.tree:
            self._count(chunk.round, 1)
        else:
            self._chains[chunk.round] += 1
        self.finish_reason = chunk.finish_reason or ""

    def drafts(self) -> Counter[tuple[str, str, str, int]]:
        while self._chains:
            self._count(*self._chains.popitem())
        return self._drafts

    def _count(self, verified: Round | None, times: int) -> None:
        source, length = (verified.source, verified.drafted) if verified else ("none", 0)
        self._drafts["rounds_total", source, "length", length] += times
        for node, position in zip(verified.nodes, verified.positions, strict=True) if verified else ():
            self._drafts["draft_tokens_total", node.source, "position", position] += times
            if node.accepted:
                self._drafts["accepted_tokens_total", node.source, "position", position] += times


class Metrics:
    def __init__(self, triton: Any, model: str, worker: str) -> None:
        """`worker` names this instance: Triton adds up instances' counters, but not their gauges."""
        self._model, self._worker = model, worker
        self._families = {
            name: triton.MetricFamily(
                name=f"specserve_{name}", description=text, kind=getattr(triton.MetricFamily, kind)
            )
            for name, (kind, text) in FAMILIES.items()
        }
        self._series: dict[tuple[object, ...], Any] = {}
        self._gauges: dict[tuple[str, ...], int] = {}
        # A series that starts at 0 lets an alert see its first increase.
        for outcome in OUTCOMES:
            self._metric("requests_total", outcome=outcome)
        self._metric("draft_fallbacks_total")
        self.set_load(0, 0)

    def set_load(self, running: int, waiting: int) -> None:
        self._set("running_requests", running)
        self._set("queue_depth", waiting)

    def set_cache(self, role: str, usage: CacheUsage) -> None:
        self._set("kv_cache_used_tokens", usage.running, role=role, state="running")
        self._set("kv_cache_used_tokens", usage.idle, role=role, state="idle")
        self._set("kv_cache_capacity_tokens", usage.capacity, role=role)

    def count_fallback(self) -> None:
        self._metric("draft_fallbacks_total").increment(1)

    def record(self, tally: Tally, outcome: str) -> None:
        self._metric("requests_total", outcome=outcome).increment(1)
        if not tally.first:
            return
        self._metric("prompt_tokens_total").increment(tally.prompt_tokens)
        self._metric("completion_tokens_total").increment(tally.tokens)
        self._metric("time_to_first_token_seconds").observe(tally.first - tally.arrived)
        if later := tally.tokens - tally.first_tokens:
            self._metric("time_per_token_seconds").observe((tally.last - tally.first) / later)
        for (name, source, label, value), count in tally.drafts().items():
            self._metric(name, source=source, **{label: str(value)}).increment(count)

    def _set(self, name: str, value: int, **labels: str) -> None:
        key = (name, *labels.values())
        if self._gauges.get(key) != value:
            self._gauges[key] = value
            self._metric(name, worker=self._worker, **labels).set(value)

    def _metric(self, name: str, **labels: str) -> Any:
        key = (name, *labels.values())
        if key not in self._series:
            buckets = {"buckets": _BUCKETS} if FAMILIES[name][0] == "HISTOGRAM" else {}
            self._series[key] = self._families[name].Metric(labels={"model": self._model, **labels}, **buckets)
        return self._series[key]


class CacheSampler:
    """Samples the in-process KV caches on a timer, so that a round pays nothing for their metrics."""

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
        """Keep sampling during the block, and afterwards until no request holds any of a cache."""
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
        # A cancelled request keeps its part of the cache until the pass that is running has ended.
        if self._requests or any(usage.running for usage in usages.values()):
            self._schedule()
        for role, usage in usages.items():
            self._report(role, usage)
