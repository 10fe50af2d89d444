"""How the tensorrt backend's own time grows with the load and with the context. `round_cost.py` times one round.

PYTHONPATH=tests python tests/benchmarks/loop_overhead.py
"""

import asyncio
import os
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import numpy as np

from specserve import AsyncClient
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters.lookup import PromptLookup
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.interfaces import Draft, Verdict
from specserve.runtime.speculation.loop import SpeculativeLoop
from specserve.runtime.speculation.tree import Tree
from support.native import native_server
from support.scripted import request


async def wave(url, requests, rounds):
    """The slowest request's seconds to its first chunk and to its last."""

    async def one(client):
        started = time.perf_counter()
        times = []
        async with aclosing(client.stream("x" * 400, max_tokens=5 * rounds, end_id=-1, draft_tokens=4)) as stream:
            for _ in range(rounds):
                await anext(stream)
                times.append(time.perf_counter() - started)
        return times[0], times[-1]

    async with AsyncClient(url) as client:
        await client.wait_until_ready()
        return np.max(await asyncio.gather(*(one(client) for _ in range(requests))), axis=0)


class InstantEngine:
    vocab_size, max_seq_len, plain_run, gives_confidences, seed_fixes_text = 1000, 10**6, 1, False, True
    max_branches, holds_plans, draft_context = 1, False, None

    def __init__(self, seconds):
        self.cost, self.random = CostCurve(seconds, knee=16), np.random.default_rng(0)

    def open(self, request):
        return self

    async def draft(self, tokens, plan):
        return Draft(self.random.integers(0, 1000, plan.max_tokens).tolist())

    async def verify(self, tokens, proposal):
        return Verdict([*proposal.tokens[: int(self.random.geometric(0.3)) - 1], int(self.random.integers(1000))])

    async def decode(self, tokens, count):
        yield await self.verify(tokens, Tree())

    def close(self):
        pass


async def loop_microseconds(context):
    """The loop's and the policy's time for a round, after the first has indexed the prompt."""
    loop = SpeculativeLoop(InstantEngine(0.08), [DraftModel(InstantEngine(0.008), 1000), PromptLookup()], 8)
    prompt = np.random.default_rng(1).integers(0, 1000, context).tolist()
    async for _ in loop.generate(request(prompt, max_tokens=20)):
        pass
    times = [time.perf_counter() async for _ in loop.generate(request(prompt, max_tokens=200))]
    return 1e6 * (times[-1] - times[0]) / (len(times) - 1)


with tempfile.TemporaryDirectory() as name:
    os.environ["SPECSERVE_CACHE"] = f"{name}/cache"
    with native_server(Path(name), batch_size=32, STANDIN_STEP_US=40_000) as server:
        url = server.url
        one, many = np.median([[asyncio.run(wave(url, n, 10)) for n in (1, 32)] for _ in range(5)], axis=0)
        print(f"200 ms rounds, (first token, finish): {one.round(3)} s alone, {many.round(3)} s for the slowest of 32")
        print(f"Ratios: {(many / one).round(2)}")

short, long = np.median([[asyncio.run(loop_microseconds(n)) for n in (400, 4000)] for _ in range(15)], axis=0)
print(f"The loop alone: {short:.0f} us a round at 400 tokens, {long:.0f} at 4,000: {long / short:.2f}x")
