"""However a server ends, callers are told, nothing waits for a running answer, and nothing is left behind."""

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from http.client import IncompleteRead
from pathlib import Path

import psutil
import pytest

from compatibility.release import unpack
from specserve import Client, Unavailable
from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.server import Server
from specserve.launch.triton import session_processes
from specserve.runtime.triton.admission import BUSY_FILE
from support.commands import http, serving, write_recipe
from support.connections import posted
from support.leftovers import Footprint, is_running, named, watchers_of
from support.machines import STANDINS, write_script
from support.metrics import eventually, metric

ENDLESS = {"max_tokens": 30000, "end_id": -1}
FREE = Endpoints(grpc_port=0, http_port=0, metrics_port=0)
TRITON, STUB = "tritonserver", "triton_python"


def signal_to(server, name, number):
    if name == "serve":  # A terminal or a supervisor signals the whole process group.
        os.killpg(server.process.pid, number)
    else:
        named(server, name)[0].send_signal(number)


@pytest.mark.parametrize(
    ("name", "number", "status", "words"),
    [
        ("serve", signal.SIGINT, 0, "Stopping with requests still running"),
        ("serve", signal.SIGTERM, 0, "Stopping with requests still running"),
        ("serve", signal.SIGKILL, -signal.SIGKILL, ""),
        (TRITON, signal.SIGTERM, 1, "Triton was stopped by SIGTERM while serving"),
        (TRITON, signal.SIGKILL, 1, "Triton was killed by SIGKILL while serving"),
        (STUB, signal.SIGKILL, 1, "Triton lost the model's Python process"),
    ],
    ids=["Ctrl-C", "the drain's deadline", "serve killed", "Triton signalled", "Triton killed", "stub killed"],
)
def test_an_ending_cuts_running_answers_with_an_error_and_leaves_nothing(tiny_repository, name, number, status, words):
    drain = 0.1 if (name, number) == ("serve", signal.SIGTERM) else 600
    with (
        serving(tiny_repository, "--drain-timeout", drain, "--verbose", start_new_session=True) as server,
        Client(server.url, retries=0) as client,
    ):
        client.generate("Hi", regex="[a-z]", max_tokens=2)  # This starts the process that tries grammars.
        stream = client.stream("Hi", draft_tokens=0, **ENDLESS)
        next(stream)
        events = posted(
            server.address("HTTP"), "/v2/models/tiny/generate_stream", {"text_input": "Hi", "stream": True, **ENDLESS}
        )
        response, footprint = events.getresponse(), Footprint(server)
        assert len(footprint.processes) == 4
        signal_to(server, name, number)
        with pytest.raises(Unavailable):
            list(stream)
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()
        events.close()
        assert server.process.wait(60) == status
        assert words in server.stderr
        # Triton's own way to stop counts down its timeout, and then hangs for a minute.
        assert server.stderr.count("Timeout ") < 3
        assert ("Signal (15)" in server.stderr) == ((name, number) == (TRITON, signal.SIGTERM))
    assert status < 0 or not any(path.exists() for path in footprint.paths)  # The watcher needs a moment.
    eventually(lambda: not footprint.left())


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_ending_while_a_recipe_loads_leaves_nothing(tmp_path, tiny_target, number, status):
    (temp := tmp_path / "temp").mkdir()
    environment = {**os.environ, "TMPDIR": str(temp)}
    recipe = write_recipe(tmp_path, tiny_target)
    with serving(recipe, "--openai-port", 0, wait=False, env=environment, start_new_session=True) as server:
        eventually(lambda: named(server, STUB), 120)
        stub = named(server, STUB)[0]
        stub.suspend()  # It will never finish loading, nor notice that Triton has gone.
        footprint = Footprint(server)
        Path(stub.environ()["TMPDIR"], "made by a library").touch()
        built = next(path for path in footprint.paths[-1].rglob("*") if path.is_symlink()).readlink()
        footprint.paths.append(next(folder for folder in built.parents if folder.name == "files").parent)
        signal_to(server, "serve", number)
        assert server.process.wait(60) == status
    eventually(lambda: not footprint.left())
    assert list(temp.iterdir()) == []


def test_sigterm_during_a_build_unwinds_it_even_in_a_containers_first_process(tmp_path, tiny_target, cache_folder):
    alone = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run(["sh", "-c", '"$@" true', "-", *alone], capture_output=True).returncode:
        pytest.skip("needs permission to make a process namespace")
    endless_build = (
        "import time, specbuild.pipeline, specserve.cli.root\n"
        "specbuild.pipeline.Build.run = lambda _, folder: (print('Ready: to build', flush=True), time.sleep(600))\n"
        "specserve.cli.root.main()"
    )
    with serving(write_recipe(tmp_path, tiny_target), command=[*alone, sys.executable, "-c", endless_build]) as server:
        assert list(cache_folder.glob("v*/*/files"))
        psutil.Process(server.process.pid).children()[0].terminate()
        assert server.process.wait(60) == 128 + signal.SIGTERM
    assert list(cache_folder.glob("v*/*/files")) == []


def test_answers_that_end_in_a_drain_reach_callers_who_read_them_late(tiny_repository):
    asked = {"max_tokens": 200, "end_id": -1}
    with serving(tiny_repository, "--verbose") as server, Client(server.url, retries=0) as client:
        stream = client.stream("Hi", draft_tokens=0, **asked)
        first = next(stream)
        body = {"text_input": "Hi", "stream": True, "num_draft_tokens": 0, **asked}
        events = posted(server.address("HTTP"), "/v2/models/tiny/generate_stream", body, receive_buffer=2048)
        response, footprint = events.getresponse(), Footprint(server)
        server.process.terminate()
        eventually(lambda: "Timeout 4" in server.stderr)  # Both answers are complete, and Triton has waited a second.
        assert sum(len(chunk.token_ids) for chunk in [first, *stream]) == 200
        assert b'"finish_reason":"length"' in response.read()
        events.close()
        assert server.process.wait(60) == 0
        assert "still running" not in server.stderr
    eventually(lambda: not footprint.left())


def test_the_gateway_passes_the_cut_on_to_its_callers(tiny_repository):
    with serving(tiny_repository, "--openai-port", 0) as server:
        body = {"model": "tiny", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True}
        connection = posted(server.address("OpenAI"), "/v1/completions", body)
        eventually(lambda: metric(server, "running_requests") == 1)
        server.process.send_signal(signal.SIGINT)
        assert connection.getresponse().status == 503
        connection.close()
        assert server.process.wait(60) == 0


def test_a_repository_with_an_older_runtime_ends_the_same_way(tmp_path):
    with serving(unpack(tmp_path) / "repositories/cpu") as server:
        footprint = Footprint(server)
        named(server, STUB)[0].suspend()  # The ending needs nothing of the runtime.
        server.process.kill()
    eventually(lambda: not footprint.left())


@contextmanager
def on_current_triton(tmp_path, monkeypatch, repository):
    write_script(tmp_path / "bin/tritonserver", f'exec {sys.executable} {STANDINS / "reaping_triton.py"} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("STANDIN_CONTROL", str(tmp_path))
    monkeypatch.setattr("specserve.launch.triton._SCAN_SECONDS", 0)
    monkeypatch.setattr("specserve.launch.cleanup._MPIRUN_SECONDS", 0)  # The stand-in does not have Triton's name.
    with Server(repository, FREE) as server:
        eventually((tmp_path / "completing").exists)
        server.check_alive()  # It sees the stub that completes the configuration.
        (tmp_path / "completed").touch()
        yield server


def test_a_stub_that_current_triton_has_reaped_is_missed(tmp_path, monkeypatch, tiny_repository):
    with on_current_triton(tmp_path, monkeypatch, tiny_repository) as server:
        assert server.wait_until_ready()
        server.check_alive()
        (stub,) = psutil.Process(server.process.pid).children()
        stub.kill()
        eventually(lambda: http(server.endpoints.url("http"), "v2/health/ready")[0] == 400)
        assert not any(process.status() == psutil.STATUS_ZOMBIE for process in session_processes(server.process.pid))
        with pytest.raises(LaunchError, match=r"lost the model's Python process .* while serving"):
            server.check_alive()
        assert not is_running(psutil.Process(server.process.pid))


def test_a_stub_that_was_reaped_before_the_first_ready_check_is_missed(tmp_path, monkeypatch, tiny_repository):
    (tmp_path / "reaped early").touch()
    with on_current_triton(tmp_path, monkeypatch, tiny_repository) as server:
        patience = iter(range(600))
        with pytest.raises(LaunchError, match=r"lost the model's Python process .* while loading"):
            server.wait_until_ready(give_up=lambda: next(patience, None) is None)


def test_a_stub_that_dies_is_not_taken_for_one_that_has_drained(tmp_path, monkeypatch, tiny_repository):
    with on_current_triton(tmp_path, monkeypatch, tiny_repository) as server:
        assert server.wait_until_ready()
        (stub,) = psutil.Process(server.process.pid).children()
        stub.kill()
        eventually(lambda: not is_running(stub))
        with pytest.raises(LaunchError, match="lost the model's Python process"):
            server.drain(give_up=lambda: False)


def test_a_drain_does_not_wait_for_a_triton_that_was_signalled_too_and_hangs(tmp_path, monkeypatch, tiny_repository):
    monkeypatch.setattr("specserve.launch.server._SIGNALLED_SECONDS", 0.1)
    with on_current_triton(tmp_path, monkeypatch, tiny_repository) as server:
        assert server.wait_until_ready()
        Path(f"/proc/{server.process.pid}/fd/1").write_text("Signal (15) received.\n")
        with (server._control / BUSY_FILE).open("a") as busy:
            fcntl.flock(busy, fcntl.LOCK_SH)  # as a request that is running does
            patience = iter(range(600))
            assert not server.drain(give_up=lambda: next(patience, None) is None)
        assert next(patience, None)
        server.kill()


def test_a_line_in_the_log_cannot_stop_a_triton_that_still_answers(tmp_path, monkeypatch, tiny_repository):
    with on_current_triton(tmp_path, monkeypatch, tiny_repository) as server:
        assert server.wait_until_ready()
        Path(f"/proc/{server.process.pid}/fd/1").write_text("Signal (15) received.\n")
        eventually(lambda: server._log.stop_signal)
        server.check_alive()
        (watcher,) = watchers_of(os.getpid())
    eventually(lambda: not is_running(watcher))
