"""Reads Triton's output, and passes on only its warnings and errors."""

import re
import signal
import sys
import threading
from collections import deque
from typing import IO

from ..cli.terminal import visible
from ..runtime.api.wire import LOG_PREFIX

_RECORD = re.compile(r"([IWE])\d{4} [\d:.]+ +\d+ \S+\] ?(.*)")
_ESCAPES = {"n": "\n", "t": "\t"}
# Lines that Triton always logs on a machine without a GPU, and one that its next line repeats.
_NOISE = re.compile(r"CudaDriverHelper|Error: Failed to initialize NVML|DCGM unable|ERROR: Failed to create instance")
# Triton shares locks with each model's Python process. It aborts with this exception if that process dies holding one.
_ABANDONED_LOCK = "boost::interprocess::lock_exception"
_STOP_SIGNAL = re.compile(r"Signal \((2|15)\) received\.$")


class ServerLog:
    def __init__(self, output: IO[bytes], verbose: bool) -> None:
        self.serving = False  # While Triton loads, only our own warnings are passed on, and not Triton's.
        self.lock_was_abandoned = False  # It is reliable only after `reason` has returned.
        self.stop_signal: signal.Signals | None = None  # a signal that Triton says it has received
        self._verbose = verbose
        self._lines: deque[str] = deque(maxlen=30)
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._reader.start()

    def reason(self) -> str:
        """Why the server ended, as far as its log says."""
        self._reader.join(2)
        return "\n".join(self._lines) or "It wrote nothing."

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                self.lock_was_abandoned |= _ABANDONED_LOCK in line
                if received := _STOP_SIGNAL.search(line):
                    self.stop_signal = signal.Signals(int(received[1]))
                record = _RECORD.fullmatch(line)
                text = _unquoted(record[2]) if record else line
                trouble = record[1] != "I" if record else bool(line) and line[0] not in "+|"
                if trouble and not _NOISE.match(text):
                    self._lines.append(text)
                if self._verbose or (trouble and (self.serving or text.startswith(LOG_PREFIX))):
                    _forward(line if self._verbose else text)


def _unquoted(message: str) -> str:
    if not message.startswith('"'):
        return message
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), message[1:-1]).rstrip()


def _forward(text: str) -> None:
    try:
        print(visible(text), file=sys.stderr, flush=True)
    except (OSError, ValueError):  # Reading must go on, or Triton would block on a full pipe.
        return
