"""Real pseudo-terminals, for what a command does only on one."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import threading
import time
import tty
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from unittest import mock

from specserve.cli.root import main

# It clears the screen, sets the title and the clipboard, rings, overwrites, reverses, and ends in Rich's markup.
HOSTILE = "a\x1b[2J\x1b]0;t\x07\x1b]52;c;eA==\x1b\\\x9b2J\b\rb\x7f\u202e\u2066[red]c[/x]:smile:"
HOSTILE_AS_TEXT = r"a\u001b[2J\u001b]0;t\u0007\u001b]52;c;eA==\u001b\\u009b2J\b\rb\u007f\u202e\u2066[red]c[/x]:smile:"


def unstyled(text):
    """Without the colours and weights that specserve itself uses, none of which is in HOSTILE."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def _open():
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 300, 0, 0))
    return outer, inner


@contextmanager
def terminal(encoding="utf-8"):
    """Puts this process's output on a terminal. At the end, the list holds the text that it received."""
    (outer, inner), received, data = _open(), [], bytearray()
    tty.setraw(inner)

    def drain():
        with suppress(OSError):
            while piece := os.read(outer, 65536):
                data.extend(piece)

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        with (
            open(os.dup(inner), "w", encoding=encoding, errors="backslashreplace") as errors,
            open(inner, "w", encoding=encoding) as results,
            mock.patch.dict(os.environ, TERM="xterm", COLUMNS="300"),
            redirect_stdout(results),
            redirect_stderr(errors),
        ):
            yield received
    finally:
        reader.join()
        os.close(outer)
        received.append(data.decode(encoding))


def on_a_terminal(*arguments, status=0, encoding="utf-8"):
    """What a command writes to a terminal, in this process."""
    with terminal(encoding) as received:
        try:
            main([str(argument) for argument in arguments], prog_name="specserve")
        except SystemExit as end:
            code = end.code
    assert code == status, received
    return received[0]


class Typist:
    """Sits at the terminal of a command."""

    def __init__(self, process, outer):
        self.process, self._outer, self._unread = process, outer, b""

    def type(self, keys):
        os.write(self._outer, keys.encode())

    def until(self, text):
        """What the terminal received up to this text, since the last call."""
        deadline = time.monotonic() + 120
        while text.encode() not in self._unread:
            assert select.select([self._outer], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            try:
                self._unread += os.read(self._outer, 65536)
            except OSError:
                raise AssertionError(f"It ended before {text!r}, after {self._unread!r}") from None
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


@contextmanager
def typing_to(command, stdout=None, **variables):
    outer, inner = _open()

    def own_the_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    process = subprocess.Popen(
        [str(word) for word in command],
        stdin=inner,
        stdout=stdout or inner,
        stderr=inner,
        env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **variables},
        start_new_session=True,
        preexec_fn=own_the_terminal,
    )
    os.close(inner)
    try:
        yield Typist(process, outer)
    finally:
        process.kill()
        process.wait()
        os.close(outer)
