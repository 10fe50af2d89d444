"""What the recordings of all releases do in the same way. It runs beside a release's source."""

import json
from dataclasses import asdict
from pathlib import Path

from compatibility.deployment import GREEDY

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
