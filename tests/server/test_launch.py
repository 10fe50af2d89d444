"""`specserve serve` as a process: starting and failing. `test_ending.py` has the ways that it ends."""

import ctypes
import mmap
import os
import platform
import shutil
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from specserve import Client, Unavailable
from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.server import Server
from support.commands import FREE_PORTS, cli, serving, write_recipe
from support.leftovers import Footprint, shared_memory_of
from support.machines import install_triton
from support.metrics import eventually


@contextmanager
def abandoned_lock(region):
    """Take the lock that Triton shares with its Python process, in a thread that then ends without giving it back."""
    with region.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        # Boost stores an object just before its name.
        offset = memory.find(b"shm_mutex\0") - (48 if platform.machine() == "aarch64" else 40)
        mutex = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory, offset)))
        thread = threading.Thread(target=ctypes.CDLL(None).pthread_mutex_lock, args=(mutex,))
        thread.start()
        thread.join()
        yield  # The kernel marks the lock only as the thread goes, so the memory must stay mapped.


def test_it_listens_on_loopback_says_one_line_and_leaves_nothing_behind(tiny_repository):
    with serving(tiny_repository) as server, Client(server.url) as client:
        assert client.generate("Hi", max_tokens=2).token_ids
        processes, footprint = server.descendants(), Footprint(server)
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 3
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert server.process.stdout.read() == ""
        assert "Traceback" not in server.stderr
    eventually(lambda: not footprint.left())


def test_a_triton_that_is_killed_with_the_lock_is_named_though_python_aborts(tiny_repository):
    with Server(tiny_repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0)) as server:
        server.wait_until_ready()
        server.process.kill()
        server.process.wait()
        server._log.lock_was_abandoned = True  # Whether Python gets to log this is a race.
        with pytest.raises(LaunchError, match="Triton was killed by SIGKILL"):
            server.check_alive()


def test_a_python_process_that_dies_with_tritons_lock_is_named_though_triton_aborts(tiny_repository):
    with serving(tiny_repository) as server, Client(server.url) as client:
        assert client.generate("Hi", max_tokens=2).token_ids
        stub = server.descendants()[1]
        (region,) = shared_memory_of([stub])
        with abandoned_lock(region):
            stub.kill()
            with pytest.raises(Unavailable):
                client.generate("Hi", max_tokens=2)
        assert server.process.wait(60) == 1
        assert "lock_exception" in server.stderr
        assert "Triton lost the model's Python process" in server.stderr


def test_a_model_that_fails_to_load_gives_tritons_own_reason(tiny_repository):
    with serving(tiny_repository, wait=False, env={**os.environ, "SPECSERVE_THREADS": "many"}) as server:
        assert server.process.wait(60) == 1
        assert "failed to load 'tiny'" in server.stderr
        assert "SPECSERVE_THREADS is 'many'" in server.stderr


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port", "--metrics-port"])
def test_a_port_in_use_is_named(tiny_repository, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = cli("serve", tiny_repository, *FREE_PORTS, flag, port, status=1).stderr
    assert f"Port {port} on 127.0.0.1 is already in use" in message
    assert flag in message


def test_chosen_ports_are_kept_from_other_programs_until_the_server_has_ended(tiny_repository):
    def is_free(protocol):
        with socket.socket() as other, suppress(OSError):
            other.bind(("127.0.0.1", getattr(server.endpoints, f"{protocol}_port")))
            return True
        return False

    server = Server(tiny_repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0, openai_port=0))
    assert not any(map(is_free, ["grpc", "http", "metrics", "openai"]))
    with server:
        assert server.wait_until_ready()
        assert not is_free("openai")  # The gateway listens only once Triton is ready.
    assert is_free("openai")


def test_bad_arguments_are_explained(tmp_path, tiny_repository):
    assert "has no manifest.json" in cli("serve", tmp_path, *FREE_PORTS, status=1).stderr
    interrupted = shutil.copytree(tiny_repository, tmp_path / "repo")
    (interrupted / ".specserve-staging").mkdir()
    assert "is running or was killed" in cli("serve", interrupted, *FREE_PORTS, status=1).stderr
    (interrupted / ".specserve-staging").rmdir()
    os.truncate(interrupted / "tiny/1/draft/weights.bin", 100)
    assert "draft/weights.bin is missing or not the size" in cli("serve", interrupted, *FREE_PORTS, status=1).stderr
    assert "Give either" in cli("serve", status=2).stderr


def test_a_recipe_or_a_pair_of_models_is_built_first(tmp_path, tiny_target, tiny_draft):
    answers = []
    for arguments in ([write_recipe(tmp_path, tiny_target)], ["--target", tiny_target, "--draft", tiny_draft]):
        with serving(*arguments) as server, Client(server.url) as client:
            answers.append(client.generate("Hi", max_tokens=20, draft_tokens=2).token_ids)
    assert answers[0] == answers[1]


def test_the_systems_triton_is_preferred_and_a_moved_repository_works(tiny_repository, tmp_path):
    install_triton(tmp_path, "--id=system")
    moved = shutil.copytree(tiny_repository, tmp_path / "it's a $new plåce")
    environment = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    with serving(moved, env=environment) as server, Client(server.url) as client:
        assert "--id=system" in server.descendants()[0].cmdline()
        assert client.generate("Hi", max_tokens=2).token_ids
