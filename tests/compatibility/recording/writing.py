"""What the recordings of all releases do in the same way. It runs beside a release's source."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from compatibility.deployment import GREEDY
from compatibility.pins import reports

WORK = Path.cwd()


def write(name, entries):
    """One entry on each line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path = WORK / f"pins/{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")


def answers(client, prompts):
    replies = [client.generate(prompt, **GREEDY) for prompt in prompts]
    made = [{"prompt": p, "text": r.text, "token_ids": r.token_ids} for p, r in zip(prompts, replies, strict=True)]
    return {"info": asdict(client.describe()), "greedy": made}


def record_reports():
    """Those that need no server."""
    os.environ["SPECSERVE_CACHE"] = str(WORK / "another-cache")  # One of the reports empties it.
    for name, command in reports.WITHOUT_SERVER.items():
        places = {"RECIPE": WORK / "recipes/cpu.yaml", "ENGINES": WORK / "engines/cpu", "OUT": WORK / "out" / name}
        write(f"reports/{name}", reports.report(command, **places))
