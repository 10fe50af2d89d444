"""TensorRT-LLM's in-flight batching on a simulated clock, in place of `EngineModel`. It computes nothing.

It follows capacityScheduler.cpp and microBatchScheduler.cpp, without chunking. Generating requests come first and are
charged a token each. New ones follow in the order of their arrival, are charged their whole input and their drafts, and
the first that does not fit closes the step. Engines on one GPU are separate processes, which it runs in time slices.
"""

import asyncio
import math
import random
import selectors
from dataclasses import dataclass, field

_SLICE = 0.002


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer."""

    def __init__(self):
        self._now, loop = 0.0, self

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task is waiting for another"
                loop._now += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self._now


@dataclass
class _Request:
    length: int
    drafts: list
    wanted: int
    streams: bool
    made: list = field(default_factory=list)
    responses: asyncio.Queue = field(default_factory=asyncio.Queue)


class InflightEngine:
    streams = True

    def __init__(self, choose, step_ms, row_ms, max_num_tokens, gpu, context_ms=1.3, call_ms=1.25):
        """`choose` gives the token at a position, and `gpu` is a lock. A step with a new request takes longer."""
        self.choose, self.max_num_tokens, self.gpu = choose, max_num_tokens, gpu
        self.step_ms, self.row_ms, self.context_ms, self.call_ms = step_ms, row_ms, context_ms, call_ms
        self.verified = []  # the input's length for each call that had drafts
        self._active, self._stepping, self._random = [], None, random.Random(step_ms)

    def on_thread(self, work):
        return work

    async def fetch(self, tensors):
        return [token async for part in self.stream(tensors, streams=False) for token in part]

    async def stream(self, tensors, streams=True):
        drafts = tensors["draft_input_ids"][0].tolist() if "draft_input_ids" in tensors else []
        request = _Request(tensors["input_ids"].shape[-1], drafts, tensors["request_output_len"].item(), streams)
        assert request.length + len(drafts) <= self.max_num_tokens
        self.verified += [request.length] * bool(drafts)
        await asyncio.sleep(self.call_ms / 1000 * self._random.uniform(0.5, 1.5))
        self._active.append(request)
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        try:
            while (tokens := await request.responses.get()) is not None:
                yield tokens
        finally:
            self._active = [other for other in self._active if other is not request]

    def _schedule(self):
        batch, charged = [], 0
        for request in sorted(self._active, key=lambda request: not request.made):
            charged += 1 if request.made else request.length + len(request.drafts)
            if charged > self.max_num_tokens:
                break
            batch.append(request)
        return batch

    async def _run(self):
        while batch := self._schedule():
            rows = sum(1 + len(request.drafts) for request in batch)
            context = self.context_ms * any(not request.made for request in batch)
            seconds = (math.hypot(self.step_ms, self.row_ms * rows) + context) / 1000
            for _ in range(slices := math.ceil(seconds / _SLICE)):
                async with self.gpu:
                    await asyncio.sleep(seconds / slices)
            for request in batch:
                self._advance(request)

    def _advance(self, request):
        start, new = request.length + len(request.made), []
        for drafted in [*request.drafts, None]:
            new.append(self.choose(start + len(new)))
            if new[-1] != drafted:
                break
        request.made += new
        is_over = bool(request.drafts) or len(request.made) == request.wanted
        if request.streams or is_over:
            request.responses.put_nowait(new if request.streams else request.made)
        if is_over:
            request.responses.put_nowait(None)
            self._active = [other for other in self._active if other is not request]
