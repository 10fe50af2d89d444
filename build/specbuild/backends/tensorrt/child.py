"""Runs a long child process with its output in a log."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from specserve.cli.progress import waiting
from specserve.launch.processes import ending_with_us
from specserve.runtime.api.disk import blame_if_full

from ...errors import BuildError

_TAIL_LINES = 20


def run_child(job: str, command: Sequence[str], folder: Path, log: Path, environment: Mapping[str, str]) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output, waiting(f"{job} (log: {log})"):
        output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
        output.flush()
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=ending_with_us(signal.SIGKILL),
        )
        try:
            with _exiting_on_sigterm():
                status = child.wait()
        finally:  # Its workers are ended too, or they would keep the GPU.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if status:
        blame_if_full(log.parent)
        blame_if_full(Path(tempfile.gettempdir()), "TMPDIR")
        with log.open(encoding="utf-8", errors="replace") as lines:
            tail = "".join(f"  {line[:400].rstrip()}\n" for line in deque(lines, _TAIL_LINES))
        how = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"failed with status {status}"
        raise BuildError(f"{job} {how}. Its last lines:\n{tail}The whole log is {log}")


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """A cancelled CI job gets SIGTERM, which by default would skip our clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
