"""A stand-in for Open MPI's mpirun, which opens ports of its own. test_mpirun.py has the real one."""

import argparse
import os
import signal
import subprocess
import sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--allow-run-as-root", action="store_true", required=True)
parser.add_argument("--oversubscribe", action="store_true")
parser.add_argument("--bind-to", choices=["none", "core"])
parser.add_argument("-n", choices=["1"], required=True)
parser.add_argument("command", nargs=argparse.REMAINDER)
child = subprocess.Popen(parser.parse_args().command, process_group=0)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(child.pid, signal.SIGKILL))  # it aborts; it does not forward
sys.exit(1 if child.wait() else 0)
