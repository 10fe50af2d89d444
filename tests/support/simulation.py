"""The real draft policy on a simulated clock, with engines that replay acceptance traces.

Run it to print the table in docs/performance.md: PYTHONPATH=tests python -m support.simulation
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from specserve.runtime.api.tokens import matching_prefix
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.interfaces import Draft, Verdict
from specserve.runtime.speculation.planner import Planner
from specserve.runtime.speculation.policy import worth_verifying
from specserve.runtime.speculation.tree import Tree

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
    holds_plans = False
    draft_context = None
    max_branches: int = 1
    vocab_size: int = 3
    max_seq_len: int = 10**6

    def __post_init__(self):
        self.cost = CostCurve(0.001 + self.weights_ms / 1000, knee=200)

    def open(self, request):
        return self.opening

    def step(self, rows):
        return math.hypot(self.weights_ms, self.row_ms * rows) / 1000


def gpu_pair():
    """Like a 70B in FP8 on one H200 (51 tokens a second alone), with a 1B draft."""
    return SimulatedEngine(19.5, 0.2), SimulatedEngine(1.8, 0.005)


class Running:
    """One request, which is also the draft model's session: it drafts what its trace says."""

    def __init__(self, trace, planner, model, length):
        self.trace, self.planner, self.length = trace, planner, length
        self.tokens, self.plain, self.drafted, self.plan = list(PROMPT), 0, 0, None
        model.engine.opening = self
        self.drafter = model.open(request(PROMPT, max_tokens=len(trace)))

    @property
    def room(self):
        return len(PROMPT) + len(self.trace) - len(self.tokens)

    async def draft(self, tokens, plan):
        self.drafted = plan.max_tokens
        return Draft(self.guesses())

    def guesses(self):
        return [RIGHT if hit else WRONG for hit in self.trace[len(self.tokens) - len(PROMPT) :][: self.drafted]]

    def close(self):
        pass

    def next_proposal(self):
        self.drafted, tree = 0, Tree()
        if self.length is not None:
            self.drafted = min(self.length, self.room - 1)
            return self.guesses()
        if not self.plain:
            self.plan = self.planner.adaptive([self.drafter], self.tokens, self.room, self.room, self.plan)
            if self.plan.drafts:
                with suppress(StopIteration):
                    self.drafter.propose(tree, self.tokens, self.plan.drafts["model"]).send(None)
                tree = worth_verifying(tree, self.plan)
            self.plain = 0 if tree else self.plan.plain_run
        self.plain = max(0, self.plain - 1)
        return tree.tokens

    def commit(self, proposal):
        produced = [RIGHT] * (1 + matching_prefix(proposal, [RIGHT] * len(proposal)))
        self.drafter.observe(Verdict(produced))
        self.tokens += produced
        return len(produced)


def simulate(traces, load, length, steps, engines=None, call_ms=2.0):
    """Keep `load(step)` requests running. Return tokens a second, and each step's proposal lengths."""
    target, draft = engines or gpu_pair()
    planner, model, random = Planner(target, MAX_DRAFT), DraftModel(draft, 3), np.random.default_rng(0)
    waiting, running, lengths = cycle(traces), [], []

    def spend(engine, rows, steps_in_call, extra_ms):
        seconds = (engine.step(rows) + extra_ms / 1000 / steps_in_call) * random.lognormal(0, 0.05)
        engine.cost.observe(rows, seconds)
        return seconds

    tokens = seconds = 0
    for step in range(steps):
        while len(running) > load(step):
            running.pop().drafter.close()
        running.extend(Running(next(waiting), planner, model, length) for _ in range(load(step) - len(running)))
        planner.running = len(running)
        proposals = [one.next_proposal() for one in running]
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
    return tokens / seconds, lengths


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
