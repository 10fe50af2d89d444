"""`tune`'s predictions beside what `bench` then measures, with trees and with chains of some lengths.

Run it as `PYTHONPATH=tests python tests/benchmarks/tune_accuracy.py PROMPTS LIMIT [LENGTH...]`.
"""

import json
import sys
import tempfile
from pathlib import Path

from support.commands import build_repository, cli, serving

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
WORK = ["--prompts", sys.argv[1], "--limit", sys.argv[2], "--max-tokens", 64, "--json"]

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    repository = build_repository(folder, TARGET, DRAFT)
    (predicted,) = json.loads(cli("tune", folder / "recipe.yaml", *WORK).stdout)["drafts"]
    print(f"Acceptance {predicted['acceptance']:.2f}", flush=True)
    cases = {"Trees": (predicted["trees"], [])}
    for length in map(int, sys.argv[3:]):
        cases[f"A chain of {length}"] = predicted["lengths"][length - 1], ["--draft-tokens", length]
    with serving(repository) as server:
        for label, (row, options) in cases.items():
            report = cli("bench", "--url", server.url, "--concurrency", 1, *options, *WORK).stdout
            measured = json.loads(report)["levels"][0]["speedup"]
            print(f"| {label} | {row['speedup']:.2f}x | {measured:.2f}x | {row['speedup'] / measured - 1:+.0%} |")
