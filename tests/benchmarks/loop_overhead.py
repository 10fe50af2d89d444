"""specserve's own cost on the tensorrt backend, with stand-in engines that only sleep.

PYTHONPATH=tests python tests/benchmarks/loop_overhead.py
"""

import asyncio
import json
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from specserve import AsyncClient
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters.lookup import PromptLookup
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.interfaces import Draft, Verdict
from specserve.runtime.speculation.loop import SpeculativeLoop
from specserve.runtime.speculation.tree import Tree
from support.checkpoints import write_checkpoint
from support.commands import build_repository, serving
from support.machines import GpuMachine
from support.scripted import request


@contextmanager
def sleeping_server(repository, **seconds):
    with serving(repository, env={**os.environ, "STANDIN_SLEEP": json.dumps(seconds)}) as server:
        yield server.url


async def wave(url, requests, rounds, **options):
    """The slowest request's seconds to its first chunk and to its last."""

    async def one(client):
        started = time.perf_counter()
        stream = client.stream("x" * 400, max_tokens=5 * rounds, draft_tokens=4, **options)
        times = [time.perf_counter() - started async for _ in stream]
        return times[0], times[-1]

    async with AsyncClient(url) as client:
        await client.wait_until_ready()
        return np.max(await asyncio.gather(*(one(client) for _ in range(requests))), axis=0)


class InstantEngine:
    vocab_size, max_seq_len, plain_run, gives_confidences, seed_fixes_text = 1000, 10**6, 1, False, True
    max_branches, holds_plans = 1, False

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


with tempfile.TemporaryDirectory() as name, GpuMachine(Path(name, "machine")).active():
    os.environ["SPECSERVE_CACHE"] = f"{name}/cache"
    model = write_checkpoint(Path(name, "model"), vocab_size=128256)
    repository = build_repository(Path(name), model, model, backend="tensorrt", limits={"max_batch_size": 32})
    with sleeping_server(repository, target=0, draft=0) as url:
        for label, options in (("greedy", {}), ("sampled, 128k vocabulary", {"temperature": 0.8})):
            spans = [np.diff(asyncio.run(wave(url, 1, 201, **options)))[0] / 200 for _ in range(7)]
            print(f"A round of 4 drafts, {label}: {1000 * statistics.median(spans):.2f} ms")
    with sleeping_server(repository, target=0.16, draft=0.04) as url:
        one, many = np.median([[asyncio.run(wave(url, n, 10)) for n in (1, 32)] for _ in range(5)], axis=0)
        print(f"200 ms rounds, (first token, finish): {one.round(3)} s alone, {many.round(3)} s for the slowest of 32")
        print(f"Ratios: {(many / one).round(2)}")

short, long = np.median([[asyncio.run(loop_microseconds(n)) for n in (400, 4000)] for _ in range(15)], axis=0)
print(f"The loop alone: {short:.0f} us a round at 400 tokens, {long:.0f} at 4,000: {long / short:.2f}x")
