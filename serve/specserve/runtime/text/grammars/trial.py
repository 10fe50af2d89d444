"""Tries each new grammar in a process of its own, before the server compiles it.

llguidance's own limits do not cover all of compiling. A long chain of references overflows its stack, which would end
the server, and some short schemas take minutes. A thread can survive neither, but a process can be lost and replaced.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ...api.errors import ServerError

MAX_SECONDS = 0.75  # Then even the refusal of a slow grammar comes within a second.
_MAX_BYTES = 2**29


class Trial:
    """For one thread. The process ends by itself when this one does, since its input closes."""

    def __init__(self, size: int, controls: Iterable[str], limits: Mapping[str, int]) -> None:
        self._settings = {"size": size, "controls": list(controls), "limits": limits}
        self._settings |= {"seconds": MAX_SECONDS, "bytes": _MAX_BYTES, "path": list(map(str, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None

    def fault(self, grammar: str) -> str | None:
        """Why the server must not compile this grammar, as a clause, or None."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        if self._ask(grammar):
            return None
        if self.close() == -signal.SIGPROF:
            return f"compiling it takes more than {MAX_SECONDS:g} s"
        return "its rules or references are nested too deeply, or it needs too much memory"

    def close(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(OSError):
            process.communicate()
        return process.wait()

    def _start(self) -> None:
        self.close()
        command = [_python(), "-I", "-S", str(Path(__file__).with_name("trial_process.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not self._ask(self._settings):
            raise ServerError(f"The process that checks grammars did not start (exit status {self.close()}).")

    def _ask(self, message: object) -> bool:
        assert self._process and self._process.stdin and self._process.stdout  # noqa: PT018
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        return bool(self._process.stdout.readline())


def _python() -> str:
    """Inside Triton, `sys.executable` is only a guess, and may be of another version."""
    own = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return str(own) if own.is_file() else sys.executable
