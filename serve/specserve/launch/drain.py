"""The launcher's half of draining. `runtime.admission` has the other."""

import fcntl
from pathlib import Path

from ..runtime.triton.admission import BUSY_FILE, DRAIN_FILE


def refuse_new_requests(control: Path) -> None:
    (control / DRAIN_FILE).touch()


def is_idle(control: Path) -> bool:
    with (control / BUSY_FILE).open("a") as busy:
        try:
            fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
