"""The real draft policy on a simulated clock, with engines that replay acceptance traces.

Run it to print the table in docs/performance.md: PYTHONPATH=tests python -m support.simulation
"""

import asyncio
import json
import math
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from specserve.runtime.cost import CostCurve
from specserve.runtime.drafting import DraftModel, FixedDrafter
from specserve.runtime.interfaces import Proposal, matching_prefix
from specserve.runtime.policy import AdaptiveDrafter, Policy

from .scripted import request

LOADS = (1, 4, 16, 64, 256)
MAX_DRAFT = 8
PROMPT = [0] * 20
RIGHT, WRONG = 1, 2


def recorded_traces():
    stored = json.loads(Path(__file__).with_name("traces.json").read_text())
    return [[hit == "1" for hit in trace] for trace in stored["traces"]]


@dataclass
class SimulatedEngine:
    """A step is bound by reading the weights until the rows' arithmetic takes longer."""

    weights_ms: float
    row_ms: float
    plain_run: int = 16
    gives_confidences: bool = False
    vocab_size: int = 3
    max_seq_len: int = 10**6

    def __post_init__(self):
        self.cost = CostCurve(0.001 + self.weights_ms / 1000, knee=200)

    def step(self, rows):
        return math.hypot(self.weights_ms, self.row_ms * rows) / 1000


def gpu_pair():
    """Like a 70B in FP8 on one H200 (51 tokens a second alone), with a 1B draft."""
    return SimulatedEngine(19.5, 0.2), SimulatedEngine(1.8, 0.005)


class Running:
    def __init__(self, trace, policy, draft, length):
        self.trace, self.tokens, self.plain, self.drafted = trace, list(PROMPT), 0, 0
        asked = request(PROMPT, max_tokens=len(trace))
        model = DraftModel(draft, self, asked, 3)
        adaptive = length is None
        self.drafter = AdaptiveDrafter(policy, asked, model) if adaptive else FixedDrafter(length, model, False, 16)

    @property
    def room(self):
        return len(PROMPT) + len(self.trace) - len(self.tokens)

    async def propose(self, tokens, count, keep_drafting):
        self.drafted = count
        return Proposal([RIGHT if hit else WRONG for hit in self.trace[len(tokens) - len(PROMPT) :][:count]])

    async def next_proposal(self):
        self.drafted, proposal = 0, []
        if not self.plain:
            proposal = (await self.drafter.propose(self.tokens, self.room - 1)).tokens
            self.plain = 0 if proposal else self.drafter.plain_run(self.room)
        self.plain = max(0, self.plain - 1)
        return proposal

    def commit(self, proposal):
        produced = [RIGHT] * (1 + matching_prefix(proposal, [RIGHT] * len(proposal)))
        self.drafter.observe(produced)
        self.tokens += produced
        return len(produced)


def simulate(traces, load, length, steps, engines=None, call_ms=2.0):
    """Keep `load(step)` requests running. Return tokens a second, and each step's proposal lengths."""
    target, draft = engines or gpu_pair()
    policy, random = Policy(target, MAX_DRAFT, prompt_lookup=False), np.random.default_rng(0)
    waiting, running, lengths = cycle(traces), [], []

    def spend(engine, rows, steps_in_call, extra_ms):
        seconds = (engine.step(rows) + extra_ms / 1000 / steps_in_call) * random.lognormal(0, 0.05)
        engine.cost.observe(rows, seconds)
        return seconds

    async def run():
        tokens = seconds = 0
        for step in range(steps):
            del running[load(step) :]
            running.extend(Running(next(waiting), policy, draft, length) for _ in range(load(step) - len(running)))
            policy.running = len(running)
            proposals = [await one.next_proposal() for one in running]
            longest = max(one.drafted for one in running)
            for depth in range(longest):  # one request's long draft holds up the whole batch
                seconds += spend(draft, sum(one.drafted > depth for one in running), longest, call_ms)
            rows = sum(len(proposal) + 1 for proposal in proposals)
            seconds += spend(target, rows, 1, call_ms * sum(map(bool, proposals)) / len(running))
            tokens += sum(one.commit(proposal) for one, proposal in zip(running, proposals, strict=True))
            lengths.append([len(proposal) for proposal in proposals])
            for one in [one for one in running if not one.room]:
                one.drafter.close()
                running.remove(one)
        return tokens / seconds

    return asyncio.run(run()), lengths


def against_hindsight(load):
    """The best fixed length, and its and the policy's speed-ups over plain decoding."""
    steps = max(120, 1500 // load)
    rates = {k: simulate(recorded_traces(), lambda _: load, k, steps)[0] for k in (None, *range(MAX_DRAFT + 1))}
    adaptive = rates.pop(None)
    best = max(rates, key=rates.get)
    return best, rates[best] / rates[0], adaptive / rates[0]


if __name__ == "__main__":
    for load in LOADS:
        best, fixed, adaptive = against_hindsight(load)
        print(f"| {load} | {best} | {fixed:.2f}x | {adaptive:.2f}x | {adaptive / fixed:.3f} |")
