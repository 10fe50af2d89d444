"""What a head costs or gains in process, against the target alone, which keeps no hidden states.

PYTHONPATH=tests python tests/benchmarks/head_cost.py BACKEND[:QUANTIZATION] TARGET HEAD...

A HEAD is a folder, or `mtp` for the target's own.

On a shared machine, whole requests vary by more than the few percent that this must show. So both sides run the
server's scheduler, policy and runners in this process, and take turns pass by pass. Each load starts with a policy that
knows nothing of the head. Prompt lookup is off.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from specserve.bench.prompts import choose_prompts
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.loading import load_head, load_runner
from specserve.runtime.text.tokenizer import Tokenizer
from support.commands import build_repository
from support.scripted import Stack, joined, request

LOADS, TOKENS = (1, 4), 64


def sides(root, manifest, load):
    """On torch, the two targets share their weights and their kind of linear layer, so that neither is luckier."""
    head, folder, backend = manifest.head, root / manifest.target.path, manifest.backend
    plain, tapped = (load_runner(backend, folder, manifest.target, load, taps) for taps in ((), head.shape.taps))
    for ours, theirs in zip(tapped._lm.modules(), plain._lm.modules(), strict=True) if backend == "torch" else ():
        ours.__class__, ours._parameters = type(theirs), theirs._parameters
    settings = {"prompt_lookup": False, "max_draft_tokens": manifest.max_draft_tokens}
    stacks = Stack(plain, **settings), Stack(tapped, load_head(backend, root / head.path, head, tapped), **settings)
    stacks[1].draft.warm_up()
    for stack in stacks:
        stack.target.warm_up()
    return stacks


def wave(stacks, requests):
    """Each side's seconds for these requests. The one that has had less time goes next."""
    results = [[stack.scheduler.add(stack.chunks(each)) for each in requests] for stack in stacks]
    seconds, busy = [0.0, 0.0], {0, 1}
    while busy:
        side, started = min(busy, key=seconds.__getitem__), time.perf_counter()
        if not stacks[side].scheduler.step():
            busy.remove(side)
        seconds[side] += time.perf_counter() - started
    plain, drafted = ([joined(result.result()) for result in each] for each in results)
    assert plain == drafted
    assert not stacks[1].fallbacks
    return seconds


def measure(root):
    manifest = Manifest.read(root)
    tokenizer = Tokenizer(root / manifest.tokenizer, manifest.chat)
    prompts = [tokenizer.encode(each.messages, 900) for each in choose_prompts(None, None)]
    requests = [request(each, manifest.end_ids, max_tokens=TOKENS, reuse_prefix=False) for each in prompts]
    for load in LOADS:
        stacks = sides(root, manifest, load)
        seconds = np.array([wave(stacks, requests[first : first + load]) for first in range(0, len(requests), load)])
        each = seconds[:, 0] / seconds[:, 1]
        speed = np.divide(*seconds.sum(axis=0))
        yield f"{load} at once: {speed:.3f}x; its waves, in order: {' '.join(f'{ratio:.2f}' for ratio in each)}"


if __name__ == "__main__":
    backend, _, quantization = sys.argv[1].partition(":")
    target = {"model": sys.argv[2], "quantization": quantization or None}
    for name in sys.argv[3:]:
        with tempfile.TemporaryDirectory() as scratch:
            keys = {"backend": backend, "limits": {"max_seq_len": 1024}}
            head = {"method": name} if name == "mtp" else Path(name).absolute()
            for line in measure(build_repository(Path(scratch), target, head, **keys)):
                print(name, line, flush=True)
