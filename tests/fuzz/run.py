"""Runs each target under Atheris for a while, and fails if an input breaks a property. `scripts/fuzz` starts this."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from fuzz.draws import random_inputs
from specserve.runtime.backends.cpu.compiler import SOURCES, host_target, run_compiler

TARGETS = ["tool_calls", "reasoning", "wire", "engine_file"]
SEEDS = 300
LIMITS = {"max_len": 1024, "timeout": 20, "rss_limit_mb": 2048, "malloc_limit_mb": 32}


def sanitized_kernels(folder):
    """The kernels report their own coverage, and any access out of bounds. Returns the variables that this needs."""
    checks = ["-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined"]
    coverage = ["-fsanitize-coverage=inline-8bit-counters,pc-table"]
    library = ["-O0", "-g", "-shared", "-fPIC", "-pthread", "-o", folder / "kernels.so"]
    run_compiler([*checks, *coverage, *library, *sorted(SOURCES.glob("*.c"))], host_target())
    runtime = Path(find_spec("atheris").origin).parents[1] / "asan_with_fuzzer.so"
    return {"LD_PRELOAD": str(runtime), "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=64:malloc_context_size=0"}


def passes(name, folder, options):
    (corpus := folder / "corpus").mkdir()
    for index, data in enumerate([options.input] if options.input is not None else random_inputs(SEEDS)):
        (corpus / str(index)).write_bytes(data)
    variables = sanitized_kernels(folder) if name == "engine_file" else {}
    kernels = folder / "kernels.so" if variables else ""
    flags = LIMITS | {"max_total_time": options.seconds, "seed": options.seed, "exact_artifact_path": folder / "found"}
    flags |= {"runs": 0} if options.input is not None else {}
    command = [sys.executable, "-m", "fuzz.fuzzer", name, kernels, corpus, *(f"-{k}={v}" for k, v in flags.items())]
    variables |= {"SPECSERVE_THREADS": "1", "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    before = os.times()
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    seconds, log = sum(os.times()[2:4]) - sum(before[2:4]), done.stdout.decode(errors="replace")
    figures = {stage: rest for *rest, stage in _progress(log)}
    if done.returncode or "DONE" not in figures:
        print("\n".join(line for line in log.splitlines() if not re.match(r"#\d+\t|INFO: Instrumenting", line)))
        print(f"{name} FAILED after {seconds:.0f} s of CPU.")
        if (folder / "found").exists():
            print(f"To run that input again: scripts/fuzz {name} --input '{(folder / 'found').read_bytes().hex()}'")
        return False
    runs, edges, memory = figures["DONE"]
    print(
        f"{name} passed {runs:,} inputs in {seconds:.0f} s of CPU and {memory} MiB. "
        f"They covered {edges:,} edges, of which the seeds covered {figures['INITED'][1]:,}.",
        flush=True,
    )
    return True


def _progress(log):
    for runs, stage, edges, memory in re.findall(r"(?m)^#(\d+)\t(\w+) +cov: (\d+).* rss: (\d+)Mb", log):
        yield int(runs), int(edges), int(memory), stage


def main():
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__.partition(".")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)}; by default, all")
    parser.add_argument("--seconds", type=int, default=120, help="for each target (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="of the mutations, or 0 for any (default: %(default)s)")
    parser.add_argument("--input", type=bytes.fromhex, metavar="HEX", help="run only this input, as a failure gives it")
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"{unknown[0]} is not a target. Choose from {', '.join(TARGETS)}.")
    if options.seconds < 1:  # To libFuzzer, 0 means no end.
        parser.error(f"--seconds is {options.seconds}, but must be 1 or more.")
    results = []
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(passes(name, Path(folder), options))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
