"""The CPU time that specserve adds to a step of vLLM, on a real Triton, with vLLM's own work stubbed out.

PYTHONPATH=tests python tests/benchmarks/vllm_overhead.py

The stub sleeps through each step, and gives every request three tokens of SmolLM2's vocabulary. Its own few lines count
as ours, and so does the setting up of each request. Only the time in vLLM's process can delay a step. The rest is spent
in other processes, while vLLM is already at work on the next.
"""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from specserve import AsyncClient
from support.checkpoints import write_checkpoint
from support.commands import serving
from support.leftovers import named
from support.native import cpu_clock
from support.vllm import build_for_vllm, engine_process, idle_environment

STEPS = 300


async def measure(url, clocks, requests, streams):
    """The milliseconds of each clock for a step, and the number of chunks in an answer."""

    async def ask(client):
        options = {"max_tokens": 3 * STEPS, "end_id": -1}
        if streams:
            chunks = [chunk async for chunk in client.stream("Hello", **options)]
            return chunks[-1].speculation.rounds, len(chunks)
        return (await client.generate("Hello", **options)).speculation.rounds, 1

    async with AsyncClient(url) as client:
        await client.wait_until_ready()
        before = np.array(list(map(time.clock_gettime, clocks)))
        rounds, chunks = zip(*await asyncio.gather(*(ask(client) for _ in range(requests))), strict=True)
        assert set(rounds) == {STEPS}
        return *(1000 * (list(map(time.clock_gettime, clocks)) - before) / STEPS), np.mean(chunks)


@click.command(context_settings={"show_default": True})
@click.option("--step-us", default=5000, help="The microseconds for which the stub sleeps in each step.")
@click.option("--runs", default=7, help="How many times the cases take turns.")
def main(step_us, runs):
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    with tempfile.TemporaryDirectory() as name:
        os.environ["SPECSERVE_CACHE"] = f"{name}/cache"
        model = write_checkpoint(Path(name, "model"), tokenizer=tokenizer, vocab_size=49152, eos_token_id=2)
        repository = build_for_vllm(Path(name), model, limits={"max_seq_len": 1024, "max_batch_size": 64})
        with serving(repository, env=idle_environment(step_us)) as server:
            processes = [engine_process(server), *named(server, "triton_python"), *named(server, "tritonserver")]
            clocks = [cpu_clock(process.pid) for process in processes]
            found = {(requests, streams): [] for requests in (1, 64) for streams in (False, True)}
            for _ in range(1 + runs):
                for case, times in found.items():
                    times.append(asyncio.run(measure(server.url, clocks, *case)))
    print(f"Milliseconds of CPU time for a step, as the median of {runs} runs")
    print("Requests  Answers   Chunks  vLLM's process  The public model  Both (range)          Triton itself")
    for (requests, streams), (_, *times) in found.items():
        (ours, model, triton, chunks), both = np.median(times, axis=0), np.sum(np.array(times)[:, :2], axis=1)
        case = f"{requests:8}  {'streamed' if streams else 'whole':8}{chunks:8.0f}"
        spread = f"{np.median(both):.2f} ({both.min():.2f} to {both.max():.2f})"
        print(f"{case}{ours:16.2f}{model:18.2f}  {spread:22}{triton:13.2f}")


main()
