"""A process whose Python is stuck ends, and any other is left alone."""

import subprocess
import sys

import pytest

HOLD_THE_GIL = "ctypes.PyDLL(None).sleep(3)"


@pytest.mark.parametrize(
    ("then", "status"), [(HOLD_THE_GIL, 1), ("time.sleep(3)", 0), (f"watchdog.close(); {HOLD_THE_GIL}", 0)]
)
def test_only_a_process_that_runs_no_python_is_ended(then, status):
    start = "import ctypes, time; from specserve.runtime.backends.tensorrt.watchdog import Watchdog"
    done = subprocess.run(
        [sys.executable, "-c", f"{start}; watchdog = Watchdog(1.5); time.sleep(0.1); {then}"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert ("most recent call first" in done.stderr) == bool(status)
