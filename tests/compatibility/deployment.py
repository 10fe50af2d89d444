"""One deployment, which the release was recorded in and which today's code is tested in."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from compatibility.release import environment_of
from support.commands import build_repository, serving
from support.machines import GpuMachine

SECRET, API_KEY = "a-secret-for-tests", "a-key-for-tests"
# The context is long enough to keep a request running, and a request that finds every slot taken is refused.
LIMITS = {"max_seq_len": 32768, "max_batch_size": 4, "max_queue": 0}
GREEDY = {"max_tokens": 16, "end_id": -1}


@contextmanager
def deployed(folder, models):
    target = {"model": str(models / "target"), "quantization": "int8"}
    repository = build_repository(folder, target, models / "draft", limits=LIMITS)
    variables = {**os.environ, "SPECSERVE_SECRET": SECRET, "SPECSERVE_API_KEY": API_KEY}
    with serving(repository, "--openai-port", 0, env=variables) as server:
        yield server


def run_app(source, server, prompt):
    """What `app.py` sees of a server through the client under `source`."""
    command = [sys.executable, Path(__file__).with_name("app.py"), server.url, json.dumps(prompt)]
    variables = environment_of(source) | {"SPECSERVE_SECRET": SECRET}
    seen = json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    assert Path(seen.pop("package")).is_relative_to(source)
    return seen


def gpu_machine(folder, source):
    """A machine of stand-ins. Only the stand-in under `source` can run the engines that were built beside it."""
    machine, standins = GpuMachine(folder), source / "tests/standins"
    if inherited := os.environ.get("PYTHONPATH"):  # Its children are to run the same specserve as this process.
        machine.variables["PYTHONPATH"] += os.pathsep + inherited
    machine.variables["STANDIN_SOURCE"] = str(standins)
    # Triton's Python does not read PYTHONPATH, and would find the installed specserve first.
    preamble = f"import sys; sys.path.insert(0, {str(source / 'serve')!r})\n"
    (folder / "backends/tensorrtllm/model.py").write_text(preamble + (standins / "tensorrtllm/model.py").read_text())
    return machine.active()
