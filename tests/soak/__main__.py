"""The program behind `scripts/soak`."""

import os
import sys
import tempfile
from pathlib import Path

import click

from compatibility.release import COMMITS
from soak import growth, limits, load, rounds, stops
from soak.models import build_pair
from support.machines import machine_for
from support.native import native_server

PARTS = ("limits", "growth", "load", "rounds", "stops")


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--requests", default=100_000, help="How many requests the load has.")
@click.option("--clients", default=64, help="How many of them are sent at once.")
@click.option("--memory-mib", default=2048, help="The cap on the server's memory while its limits are tried.")
@click.option(
    "--backend",
    default="cpu",
    type=click.Choice(["cpu", "torch", "tensorrt", "llmapi"]),
    help="The backend for the load. The last two use stand-ins.",
)
@click.option("--rounds", "round_count", default=100_000, help="How many rounds must verify a draft.")
@click.option("--streams", default=5000, help="How many streams are left early in each way.")
@click.option("--release", type=click.Choice([*COMMITS]), help="Try this release's server in `rounds` and `stops`.")
def main(parts, requests, clients, memory_mib, backend, round_count, streams, release):
    """Run the named parts, or all of them, and exit with status 1 if any fails. Run nothing else meanwhile.

    \b
    limits  sends each kind of request at its limit and past it, and times a bystander.
    growth  compares time and memory at the usual size of each input and at ten times that.
    load    mixes grammars, tools, cancels and bad input, and then kills one of two replicas.
    rounds  speculates beside plain streams, early stops and grammars, on native stand-in engines.
    stops   leaves streams early in every way, on a Triton whose races have been widened.
    """
    os.environ.setdefault("SPECSERVE_THREADS", "1")  # The callers need a core too.
    passed = {}
    for part in parts or PARTS:
        print(f"\n== {part}", flush=True)
        chosen = backend if part == "load" else "cpu"
        with tempfile.TemporaryDirectory() as name, machine_for(chosen, folder := Path(name)):
            if part == "load":
                passed[part] = load.check(build_pair(folder, chosen, 2048), requests, clients)
            elif part == "rounds":
                with native_server(folder, release=release, batch_size=16, **rounds.BUSY) as server:
                    passed[part] = rounds.check(server, round_count, stops=not release)
            elif part == "stops":
                with native_server(
                    folder, "--openai-port", 0, release=release, batch_size=16, **stops.WIDENED
                ) as server:
                    passed[part] = stops.check(server, streams)
            elif part == "limits":
                passed[part] = limits.check(build_pair(folder, chosen, limits.CONTEXT), memory_mib)
            else:
                passed[part] = growth.check(build_pair(folder, chosen, growth.CONTEXT))
    print("\n" + ", ".join(f"{part}: {'passed' if good else 'FAILED'}" for part, good in passed.items()))
    sys.exit(0 if all(passed.values()) else 1)


main()
