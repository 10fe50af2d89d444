"""The host's time for a round on the fast runner, with the device's work stubbed out.

PYTHONPATH=tests python tests/benchmarks/host_time.py

Everything of ours runs for real, from the event loop and the policy to the buffers that go to the device. The stub
replays no graph. It makes up tokens, of which 75% of the drafted ones are right, and its own time is taken off. The
policy is told the costs of an 8B and a 1B model on an H100, so that it plans as it would there.

A round is timed from the end of one pass until the next is queued, which is how long a GPU would stand idle. Delivering
each request's tokens to its task comes after that, while a GPU would be at work.
"""

import asyncio
import gc
import statistics
import time

import numpy as np
import torch

from specserve.runtime.backends.torch.device import Device
from specserve.runtime.speculation.cost import CostCurve
from support.decoders import fast_runner, tiny_model
from support.scripted import Stack, request

VOCAB, PROMPT, ACCEPTANCE = 128_256, 400, 0.75
SETTLING, ROUNDS, REPEATS = 60, 200, 40
random = np.random.default_rng(0)
WORDS = (random.zipf(1.2, 2**20) % VOCAB).astype(np.int32)  # As in real text, prompt lookup often finds a short match.


class StubDevice(Device):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.layout, self.own_seconds, self.drafted = None, 0.0, []
        self.queued, self.ended = [], []  # for each pass, on a clock that leaves out the stub's own time

    def replay(self):
        self.queued.append(time.perf_counter() - self.own_seconds)

    def is_busy(self):
        started = time.perf_counter()
        results, plan = self.layout.results.on_host["chosen"], self.layout._plan.on_host
        first = random.integers(len(WORDS) - results.size)
        results.flat = WORDS[first : first + results.size]
        tokens = plan["tokens"][: plan["pieces"].reshape(-1, 5)[: plan["header"][0], 2].sum()]
        rows = np.flatnonzero(tokens[: results.shape[1]] < 0)
        right = rows[random.random(len(rows)) < ACCEPTANCE]
        results.flat[-1 - tokens[right]] = results[0, right - 1]
        self.drafted.append(len(rows))
        self.ended.append(started - self.own_seconds)
        self.own_seconds += time.perf_counter() - started
        return False


class AssumedCost(CostCurve):
    def __init__(self, reading, each_row):
        super().__init__(reading, knee=256)
        self._assumed = lambda rows: (reading**2 + (rows * each_row) ** 2) ** 0.5

    def observe(self, rows, seconds):
        super().observe(rows, self._assumed(rows))


def stubbed(model):
    runner = fast_runner(model, max_seq_len=4096, slots=32, device=StubDevice())
    runner.device.layout, runner.steps = runner.layout, [runner.device.replay] * len(runner.steps)
    return runner


def new_stack(target, draft):
    stack = Stack(target, draft)
    stack.target.cost = stack.target.queue.cost = AssumedCost(6e-3, 25e-6)
    stack.draft.cost = stack.draft.queue.cost = AssumedCost(1.1e-3, 4e-6)
    return stack


async def serve(stack, requests):
    await asyncio.gather(*map(stack.served, requests))


def measure(target, draft, load, **options):
    """A round's mean milliseconds until the next is queued and in all, and the tokens drafted for each request."""
    stack, device = new_stack(target, draft), target.device
    device.queued, device.ended, device.drafted, draft.device.queued = [], [], [], []
    prompts = [WORDS[n * PROMPT : (n + 1) * PROMPT].tolist() for n in range(load)]
    length = 4 * (SETTLING + ROUNDS)
    requests = [request(each, [VOCAB - 1], max_tokens=length, seed=n, **options) for n, each in enumerate(prompts)]
    asyncio.run(serve(stack, requests))
    rounds, following = slice(SETTLING, SETTLING + ROUNDS), slice(SETTLING + 1, SETTLING + ROUNDS + 1)
    spans = (np.subtract(later[following], device.ended[rounds]) for later in (device.queued, device.ended))
    return *(1000 * span.mean() for span in spans), np.mean(device.drafted[rounds]) / load


def main():
    torch.set_num_threads(1)
    model = tiny_model(vocab_size=VOCAB)
    target, draft = stubbed(model), stubbed(model)
    sampling = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.95}}
    cases = [(load, name, length) for load in (1, 32) for name in sampling for length in (None, 4)]
    found = {case: [] for case in cases}
    gc.freeze()  # as a server does once it has loaded
    for _ in range(REPEATS):  # The cases take turns, so that a drifting machine treats them alike.
        for (load, name, length), runs in found.items():
            runs.append(measure(target, draft, load, draft_tokens=length, **sampling[name]))
    print(f"Milliseconds, as the median and range of {REPEATS} runs")
    print("Requests  Sampling  Draft length   The round            With delivery")
    for (load, name, length), runs in found.items():
        *columns, drafted = zip(*runs, strict=True)
        cells = [f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})" for times in columns]
        print(f"{load:8}  {name:8}  {'fixed' if length else 'adaptive':8} {np.mean(drafted):.1f} ", *cells, sep="  ")


if __name__ == "__main__":
    main()
