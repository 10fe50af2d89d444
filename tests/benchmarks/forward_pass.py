"""Milliseconds for single passes of a cpu repository's engines, interleaved, with no server.

python tests/benchmarks/forward_pass.py CPU_REPOSITORY
"""

import statistics
import sys
import time
from pathlib import Path

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.cpu.runner import OnnxRunner
from specserve.runtime.engine.runner import Segment

root = Path(sys.argv[1])
manifest = Manifest.read(root)
target, unpadded = (OnnxRunner(root / manifest.target.path, 1024, 1, exact) for exact in (True, False))
draft = OnnxRunner(root / manifest.draft.path, 1024, 1, exact=False)
passes = {
    "target, 1 row": (target, 1),
    "the same without exact attention": (unpadded, 1),
    "target, 5 rows": (target, 5),
    "target, 9 rows": (target, 9),
    "draft, 1 row": (draft, 1),
}
for model in (target, unpadded, draft):
    model.forward([Segment(0, 0, list(range(800)), 1)])
for context in (800, 400, 100):
    times = {name: [] for name in passes}
    for _ in range(15):
        for name, (model, rows) in passes.items():
            started = time.perf_counter()
            model.forward([Segment(0, context, [5] * rows, rows)])
            times[name].append(time.perf_counter() - started)
    print(context, {name: round(1000 * statistics.median(values), 1) for name, values in times.items()})
