"""Runs a long child process with its output in a log."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from specserve.cli.progress import waiting
from specserve.launch.signals import ending_with_us, exiting_on_signals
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
            with exiting_on_signals():  # A cancelled CI job gets SIGTERM, which by default skips the clean-up.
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
