"""Serves a model on loopback, and runs real clients against it. `scripts/check-clients` starts this."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from clients.forecaster import write_forecaster
from support.commands import serving, write_recipe

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
CHECKS = ["scripted", "lm-eval", "real"]
NO_TELEMETRY = {
    **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_OFFLINE"), "1"),
    **dict.fromkeys(("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "LOGFIRE_SEND_TO_LOGFIRE"), "false"),
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
}


@contextmanager
def served(folder, name, target, draft):
    """Yields the clients' environment variables. Any key of the user's own is kept out of them."""
    recipe = write_recipe(folder, target, draft, name=name, limits={"max_seq_len": 2048})
    key = {"SPECSERVE_API_KEY": "local", "OPENAI_API_KEY": "local"}
    with serving(recipe, "--openai-port", 0, env=os.environ | key) as server:
        url = f"http://{server.address('OpenAI')}/v1"
        yield os.environ | NO_TELEMETRY | key | {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}


def passes(check, folder, python, tries):
    target, draft, program, arguments = {
        "scripted": (folder / "forecaster", None, "frameworks.py", ["forecaster", "1"]),
        "lm-eval": ({"model": SMALL, "quantization": "none"}, None, "scoring.py", [SMALL]),
        "real": (LARGE, SMALL, "frameworks.py", ["smollm2", str(tries)]),
    }[check]
    if check == "scripted":
        write_forecaster(target)
    print(f"== {check}", flush=True)
    with served(folder, "forecaster" if check == "scripted" else "smollm2", target, draft) as variables:
        command = [python, Path(__file__).with_name(program), *arguments]
        return subprocess.run(command, env=variables, cwd=folder).returncode == 0


def main():
    parser = argparse.ArgumentParser("scripts/check-clients", description=__doc__.partition(".")[0])
    parser.add_argument(
        "--check",
        action="append",
        choices=CHECKS,
        help="By default scripted and lm-eval, which should pass. real tries SmolLM2 1.7B, which makes mistakes.",
    )
    parser.add_argument("--tries", type=int, default=3, help="How often the real model gets each case.")
    parser.add_argument("--python", required=True, help=argparse.SUPPRESS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        python, checks = Path(given.python).absolute(), given.check or CHECKS[:2]
        failed = [check for check in checks if not passes(check, Path(folder), python, given.tries)]
    sys.exit(f"Not every case passed in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
