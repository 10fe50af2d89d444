"""The server's CPU time on the tensorrt backend, against release 0.2.0's, with native engines that run no model.

PYTHONPATH=tests python tests/benchmarks/round_cost.py
"""

import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from compatibility.release import SECOND
from specserve import Client
from support.native import cpu_clock, native_server

SAMPLED = {"temperature": 0.8}
# Each has a prompt's length, how many requests run at once, and their options.
CASES = {
    "greedy round": (400, 1, {"draft_tokens": 4}),
    "sampled round": (400, 1, {"draft_tokens": 4, **SAMPLED}),
    "greedy round, 7,000 tokens": (7000, 1, {"draft_tokens": 4}),
    "greedy round, 8 at once": (400, 8, {"draft_tokens": 4}),
    "sampled round, 8 at once": (400, 8, {"draft_tokens": 4, **SAMPLED}),
    # The stand-in's draft is as slow as its target, so the policy decodes plainly, in short runs.
    "plain token, in runs": (400, 1, {"draft_tokens": None}),
    "plain token": (400, 1, {"draft_tokens": 0}),
    "plain token, 8 at once": (400, 8, {"draft_tokens": 0}),
}


def measure(client, clocks, prompts, options):
    """The milliseconds of CPU time for each round or token, and of wall time for each that one request takes."""

    def steps(prompt):
        chunks = list(client.stream(prompt, max_tokens=1000, end_id=-1, **options))
        return len(chunks) if options["draft_tokens"] else sum(len(chunk.token_ids) for chunk in chunks)

    def now():
        return np.array([sum(map(time.clock_gettime, clocks)), len(prompts) * time.perf_counter()])

    with ThreadPoolExecutor(len(prompts)) as pool:
        before, count = now(), sum(pool.map(steps, prompts))
    return 1000 * (now() - before) / count


@click.command(context_settings={"show_default": True})
@click.option("--step-us", default=0, help="The microseconds for which an engine sleeps in each step.")
@click.option("--runs", default=15, help="How many times the two servers take turns in each case.")
@click.option("--only", default="", help="Run only the cases whose names end with this.")
def main(step_us, runs, only):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        os.environ["SPECSERVE_CACHE"], sides, numbers = f"{name}/cache", [], itertools.count()
        for release in (SECOND, None):
            settings = {"release": release, "vocab_size": 128256, "STANDIN_STEP_US": step_us}
            server = stack.enter_context(native_server(Path(name, release or "checkout"), **settings))
            clocks = [cpu_clock(each.pid) for each in (server.process, *server.descendants())]
            sides.append((stack.enter_context(Client(server.url, timeout=60)), clocks))
        print(f"{'':28}CPU ms: release, now, ratio (range)    wall ms: release, now")
        for case, (length, requests, options) in CASES.items():
            times = np.zeros((1 + runs, 2, 2))
            for run in range(1 + runs) if case.endswith(only) else ():
                prompts = [f"{next(numbers)} ".ljust(length, "x") for _ in range(requests)]
                for side in (0, 1) if run % 2 else (1, 0):
                    times[run, side] = measure(*sides[side], prompts, options)
            if times.any():
                (cpu, wall), ratios = np.median(times[1:], axis=0).T, times[1:, 1, 0] / times[1:, 0, 0]
                spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
                print(f"{case:28}{cpu[0]:15.2f}{cpu[1]:6.2f} {spread}{wall[0]:15.2f}{wall[1]:6.2f}", flush=True)


main()
