"""vLLM's process, as its parent sees it. `host.py` runs inside it, and describes the messages."""

import json
import os
import re
import select
import subprocess
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from signal import Signals
from typing import Any

from ...api.errors import SpecserveError
from .hosting import ENVIRONMENT_VARIABLE, PYTHON_VARIABLE, vllm_python

# This makes the runtime importable without the folder around it, which may hold another environment's packages.
_START = """
import sys, types
sys.path[:] = filter(None, sys.path)
(package := types.ModuleType("_specserve_runtime")).__path__ = [sys.argv[1]]
sys.modules[package.__name__] = package
from _specserve_runtime.backends.vllm.host import main
main(int(sys.argv[2]))
"""
_DEFAULTS = {"VLLM_LOGGING_LEVEL": "WARNING", "PYTHONUNBUFFERED": "1"}
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The scheduler runs in the process that we start.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# The last line of a traceback that a worker has logged. vLLM's own error says only that some worker failed.
_WORKER_ERROR = re.compile(rb"\(\w*Worker[^)]*\) ERROR [^\]]*\] ([\w.]*(?:Error|Exception)\b.*)")


class EngineProcess:
    def __init__(self, setup: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        """`environment` has the variables that `hosting.launch` adds."""
        self.connection, theirs = Pipe()
        self._poller = select.poll()  # The connection's own method would make a new one for each step.
        self._poller.register(self.connection, select.POLLIN)
        self._last_words, self._has_ended = "", False
        self._sender = ThreadPoolExecutor(1)  # A send waits if vLLM is stuck, and the event loop must not.
        python, runtime = environment.get(PYTHON_VARIABLE) or vllm_python(), Path(__file__).absolute().parents[2]
        with theirs:
            self._process = subprocess.Popen(
                [python, "-c", _START, str(runtime), str(theirs.fileno())],
                env=_environment(environment),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        self._worker_error = ""
        self._log = threading.Thread(target=self._relay_log, daemon=True)
        self._log.start()
        self.send(setup)

    def wait_until_loaded(self) -> int:
        if (capacity := self.receive()) is None:
            raise SpecserveError(self.failure())
        return int(capacity)

    def has_message(self) -> bool:
        return bool(self._poller.poll(0))

    def receive(self) -> Any:
        """The next message, or None if vLLM has failed."""
        with suppress(EOFError, OSError):
            if not isinstance(message := self.connection.recv(), str):
                return message
            self._last_words = message
        return None

    def send(self, message: object) -> None:
        with suppress(RuntimeError):  # It has been closed.
            self._sender.submit(self.connection.send, message)

    def wait(self) -> int:
        """Wait for the process to end, and then end the workers that it leaves."""
        status = self._process.wait()
        with suppress(ProcessLookupError):
            if not self._has_ended:  # Later, its id may be another program's.
                self._has_ended = True
                os.killpg(self._process.pid, Signals.SIGKILL)
        return status

    def failure(self) -> str:
        """Why it has ended, once `receive` has returned None."""
        status = self.wait()
        self._log.join(1)
        if self._last_words:
            return f"vLLM stopped: {self._last_words}{self._worker_error}"
        if status >= 0:
            return f"vLLM exited with status {status}."
        return f"vLLM was killed by {Signals(-status).name}{' (out of memory?)' * (status == -Signals.SIGKILL)}."

    def close(self) -> None:
        self._sender.shutdown(wait=False, cancel_futures=True)
        self._process.kill()
        self.wait()

    def _relay_log(self) -> None:
        """vLLM logs to its standard output, and ours is only for the line that says that the server is ready."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if not self._worker_error and (error := _WORKER_ERROR.match(line)):
                    self._worker_error = f"\nA worker's first error was {error[1].decode(errors='replace')}"
                with suppress(OSError):
                    os.write(2, line)


def _environment(ours: Mapping[str, str]) -> dict[str, str]:
    """Our own variables hold the server's secrets, and a checkpoint's code may run in vLLM."""
    variables = _DEFAULTS | dict(ours) | json.loads(ours.get(ENVIRONMENT_VARIABLE, "{}")) | _FIXED
    return {name: value for name, value in variables.items() if value is not None and not name.startswith("SPECSERVE_")}
