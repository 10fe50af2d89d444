"""The `--json` reports. Costs and draft lengths are given, so that no key's type depends on a clock."""

import json

from support.commands import cli

_FEW = ["--limit", 3, "--max-tokens", 12]
# In a command, RECIPE is a cpu recipe, OUT is a folder to write, and ENGINES is what `engines` wrote.
WITHOUT_SERVER = {
    "build": ["build", "RECIPE", "--out", "OUT"],
    "build-dry-run": ["build", "RECIPE", "--out", "OUT", "--dry-run"],
    "convert": ["convert", "RECIPE", "--out", "OUT"],
    "engines": ["engines", "RECIPE", "--out", "OUT"],
    "repo": ["repo", "RECIPE", "--out", "OUT", "--target-engine", "ENGINES/target", "--draft-engine", "ENGINES/draft"],
    "cache": ["cache"],
    "check": ["check", "RECIPE"],
    "doctor": ["doctor"],
    "tune": ["tune", "RECIPE", *_FEW, "--raw", "--target-ms", 10, "--draft-ms", 1],
    "tune-assumed": ["tune", "--acceptance", 0.7, "--cost-ratio", 0.1],
    "tune-gpu": ["tune", "RECIPE", "--acceptance", 0.9, "--backend", "tensorrt", "--gpu", "H100"],
    "cache-prune": ["cache", "prune", "--all"],
}
WITH_SERVER = {
    "bench": ["bench", *_FEW, "--concurrency", "1,2", "--draft-tokens", 2],
    "generate": ["generate", "Hello", "--max-tokens", 8],
    "health": ["health"],
    "verify": ["verify", "--limit", 2, "--max-tokens", 8, "--concurrency", 2, "--samples", 0],
}


def report(command, **places):
    words = []
    for word in map(str, command):
        name, slash, rest = word.partition("/")
        words.append(f"{places[name]}{slash}{rest}" if name in places else word)
    status = int(command is WITHOUT_SERVER["tune-gpu"])  # A draft that is as large as its target cannot pay.
    return json.loads(cli(*words, "--json", status=status).stdout)
