"""Milliseconds for one pass of a cpu repository's models, by context and rows.

Usage: forward_pass.py REPOSITORY [CONTEXT...]

The context is copies of one page, since a pass takes the same time whatever the cache holds.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment, pages_for

ROWS = (1, 2, 4, 8, 12, 16, 24)
CHUNK = 256

root, contexts = Path(sys.argv[1]), list(map(int, sys.argv[2:])) or [400, 4000, 16000]
manifest = Manifest.read(root)
entries = {"Target": manifest.target, "Draft": manifest.draft}
runners = {name: CpuRunner(root / entry.path, max(contexts) + CHUNK, 1) for name, entry in entries.items()}
print(f"{runners['Target'].instruction_set}, {runners['Target'].threads} threads")
print("| Model | Context |", " | ".join(map(str, ROWS)), f"| Prefill of {CHUNK} |")
for context in contexts:
    seconds = defaultdict(list)
    for runner in runners.values():
        runner.forward([Segment(0, 0, range(runner.page_size), 0)])
        for page in range(1, pages_for(context + CHUNK, runner.page_size)):
            runner.copy_pages([0], [page])
    for repeat in range(7):
        for rows in (*ROWS, CHUNK) if repeat < 3 else ROWS:
            for name, runner in runners.items():  # They take turns as in a round, so neither stays in the processor.
                started = time.perf_counter()
                runner.forward([Segment(0, context, range(rows), rows % CHUNK)])
                seconds[name, rows].append(time.perf_counter() - started)
    for name in runners:
        times = (f"{1000 * median(seconds[name, rows]):.1f}" for rows in (*ROWS, CHUNK))
        print(f"| {name} | {context} |", " | ".join(times), "|")
