"""`tune`'s predictions beside what `bench` then measures, at fixed draft lengths.

Run it as `PYTHONPATH=tests python tests/benchmarks/tune_accuracy.py PROMPTS LIMIT`.
"""

import json
import sys
import tempfile
from pathlib import Path

from support.commands import build_repository, cli, serving, write_recipe

TARGET, *DRAFTS = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M", "360M"))
WORK = ["--prompts", sys.argv[1], "--limit", sys.argv[2], "--max-tokens", 64, "--json"]

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    report = json.loads(cli("tune", write_recipe(folder, TARGET, DRAFTS[0]), "--draft", DRAFTS[1], *WORK).stdout)
    for draft, predicted in zip(DRAFTS, report["drafts"], strict=True):
        print(f"{draft}: acceptance {predicted['acceptance']:.2f}", flush=True)
        with serving(build_repository(folder, TARGET, draft)) as server:
            for row in predicted["lengths"][:6]:
                options = ["--url", server.url, "--concurrency", 1, "--draft-tokens", row["length"], *WORK]
                measured = json.loads(cli("bench", *options).stdout)["levels"][0]["speedup"]
                error = row["speedup"] / measured - 1
                print(f"| {row['length']} | {row['speedup']:.2f}x | {measured:.2f}x | {error:+.0%} |", flush=True)
