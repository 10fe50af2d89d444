"""Times push and pull of a large repository against the AWS CLI, on an S3 server on loopback.

    PYTHONPATH=tests python tests/benchmarks/transfer.py REPOSITORY

REPOSITORY is any built one. A copy of it gets a file of random bytes, so that it has the size that is asked for.
`weed` and `aws` must be on PATH, and the temporary folder needs four times that size.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import click

from specserve.launch.integrity import record_files
from support.commands import SPECSERVE
from support.s3 import BUCKET, environment, running_s3


def padded(repository, folder, size):
    shutil.copytree(repository, folder, ignore=shutil.ignore_patterns("__pycache__", ".specserve-*"))
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").unlink()
    missing = size - sum(record["size"] for record in manifest["files"].values())
    with (folder / manifest["name"] / "1/padding.bin").open("wb") as file:
        for start in range(0, missing, 2**24):
            file.write(os.urandom(min(2**24, missing - start)))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"files": record_files(folder)}))
    return folder


def measured(command, endpoint):
    """Seconds, and the peak of resident memory in MiB."""
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | environment(endpoint), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


@click.command(help=__doc__)
@click.argument("repository", type=click.Path(exists=True, path_type=Path))
@click.option("--gigabytes", default=5.0)
@click.option("--rounds", default=3)
def main(repository, gigabytes, rounds):
    url, results = f"s3://{BUCKET}/repo", {}
    with tempfile.TemporaryDirectory() as scratch:
        source = padded(repository, Path(scratch, "source"), int(gigabytes * 1e9))
        for number in range(rounds):
            for tool in ("specserve", "aws")[:: -1 if number % 2 else 1]:
                with tempfile.TemporaryDirectory(dir=scratch) as data, running_s3(Path(data)) as s3:
                    time.sleep(20)  # SeaweedFS holds writes back for its first 15 seconds.
                    out, sync = Path(data, "out"), ["aws", "s3", "sync", "--only-show-errors"]
                    ours = [*SPECSERVE, "push", source, url], [*SPECSERVE, "pull", url, "--out", out]
                    commands = ours if tool == "specserve" else ([*sync, source, url], [*sync, url, out])
                    for step, command in zip(("push", "pull"), commands, strict=True):
                        results.setdefault((step, tool), []).append(result := measured(command, s3.endpoint))
                        print(f"round {number + 1}: {tool} {step} {result[0]:.1f} s, {result[1]:.0f} MiB", flush=True)
    for step in ("push", "pull"):
        ours, theirs = results[step, "specserve"], results[step, "aws"]
        ratios = [their[0] / our[0] for our, their in zip(ours, theirs, strict=True)]
        print(
            f"{step}: {statistics.median(ratios):.2f}x the AWS CLI's speed ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"at most {max(run[1] for run in ours):.0f} MiB against {max(run[1] for run in theirs):.0f} MiB"
        )


if __name__ == "__main__":
    main()
