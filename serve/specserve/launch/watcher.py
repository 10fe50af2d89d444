"""A small process that outlives this one, to clean up after it if it is killed."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import cleanup


@contextmanager
def cleaned_if_killed(folder: Path, shm_prefix: str = "") -> Iterator[Callable[[int], None]]:
    """If this process dies in the block, the folder and the shared memory regions are removed.

    The block gets a function that takes the id of a session, whose processes are then ended first.
    """
    command = [sys.executable, "-I", "-S", cleanup.__file__, str(folder.absolute()), shm_prefix]
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to our process group must not reach it.
    ) as starter:
        starter.wait()

        def tell(message: object) -> None:
            assert starter.stdin
            with suppress(BrokenPipeError):  # The server can run without its watcher.
                starter.stdin.write(f"{message}\n".encode())

        try:
            yield tell
        finally:
            tell(cleanup.DISMISSED)
            assert starter.stdout
            starter.stdout.read()  # This returns when the watcher has gone.
