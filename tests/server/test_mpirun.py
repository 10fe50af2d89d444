"""The launch under the real mpirun, inside a network namespace that has only loopback."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from specserve import Client
from support.commands import build_repository, serving
from support.leftovers import Footprint
from support.machines import STANDINS, write_script
from support.metrics import eventually

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
ISOLATED = ["unshare", "--map-root-user", "--net"]
LOOPBACK = {"127.0.0.1", "::1"}


def listening(processes):
    return {each.laddr.ip for p in processes for each in p.net_connections() if each.status == psutil.CONN_LISTEN}


def scenario(repository):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    os.environ.update(OMPI_MCA_btl_tcp_if_exclude="lo")  # as some clusters set it
    with (
        serving(repository, "--verbose", env={**os.environ, "SPECSERVE_SECRET": "hunter2"}) as server,
        Client(server.url, secret="hunter2") as client,
    ):
        assert client.generate("Hi", max_tokens=8, end_id=-1, draft_tokens=2).speculation.accepted
        processes = server.descendants()
        assert [process.name() for process in processes[:2]] == ["mpirun", "tritonserver"]
        assert not [process for process in processes if "hunter2" in " ".join(process.cmdline())]
        assert {"127.0.0.1"} <= listening(processes[:1]) <= LOOPBACK
        assert set(processes[-1].cpu_affinity()) == os.sched_getaffinity(0)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "successfully unloaded 'tiny_target'" in server.stderr
    assert not [process for process in processes if process.is_running() and process.status() != "zombie"]
    with tempfile.TemporaryDirectory() as temp, serving(repository, env={**os.environ, "TMPDIR": temp}) as server:
        footprint = Footprint(server)
        server.process.kill()
        eventually(lambda: not footprint.left())
        assert os.listdir(temp) == []  # Open MPI keeps a folder there.
    with tempfile.TemporaryDirectory() as folder:
        write_script(Path(folder, "tritonserver"), f"exec {sys.executable} {STANDINS / 'spawning_rank.py'}")
        environment = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}
        with serving(repository, "--verbose", wait=False, env=environment) as server:
            eventually(lambda: "A worker sent 42" in server.stderr, 60)
            assert "A worker's transfer buffers are 0B" in server.stderr
            ranks = server.descendants()[1:]
            assert [bool(listening([rank])) for rank in ranks] == [True] * 3
            assert listening(server.descendants()) <= LOOPBACK


def test_under_mpirun_triton_has_all_cores_our_signal_and_only_loopback(machine, tmp_path, tiny_target):
    (machine.folder / "bin/mpirun").unlink()
    if not (shutil.which("mpirun") and shutil.which("unshare")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs Open MPI, and permission to make a network namespace")
    repository = build_repository(tmp_path, tiny_target, tiny_target, backend="tensorrt")
    path = f"{os.environ['PYTHONPATH']}:{Path(__file__).parents[1]}"
    done = subprocess.run([*ISOLATED, sys.executable, __file__, repository], env={**os.environ, "PYTHONPATH": path})
    assert done.returncode == 0


if __name__ == "__main__":
    scenario(sys.argv[1])
