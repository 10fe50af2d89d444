"""Plain decoding is streamed from engines that step as fast as real ones, and speculation beside it never deadlocks."""

import statistics

import pytest

from compatibility.release import SECOND
from soak import rounds
from specserve import Client, Tls
from support.certificates import issue
from support.commands import serving, with_edited_runtime
from support.metrics import eventually
from support.native import native_repository, native_server

pytestmark = pytest.mark.slow

SECRET = "s3cret"
PLAIN = {"max_tokens": 40, "end_id": -1, "draft_tokens": 0}


def test_every_plain_run_comes_token_by_token_behind_a_secret_and_mutual_tls(tmp_path):
    authority = issue(tmp_path, "authority")
    own, caller = issue(tmp_path, "llm.test", authority), issue(tmp_path, "caller", authority)
    flags = ["--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", authority.cert]
    # A proxy in the environment must not be given the server's calls to itself.
    variables = {"SPECSERVE_SECRET": SECRET, "https_proxy": "http://127.0.0.1:1", "STANDIN_STEP_US": 10_000}
    tls = Tls(authority.cert, caller.cert, caller.key, "llm.test")
    with native_server(tmp_path, *flags, **variables) as server, Client(server.url, secret=SECRET, tls=tls) as client:
        # The stand-in's draft is as slow as its target, so the policy soon decodes plainly too.
        for options in ({}, {"regex": "[a-z]{200}", "end_id": None}, {"draft_tokens": None, "max_tokens": 150}):
            chunks = [chunk for chunk in client.stream("Hi", **PLAIN | options) if not chunk.round]
            assert len(chunks) >= 20
            assert statistics.median(len(chunk.token_ids) for chunk in chunks) == 1
        assert "bursts" not in server.stderr


def test_runs_are_fetched_whole_while_the_port_cannot_be_used(tmp_path):
    repository, environment = native_repository(tmp_path, SPECSERVE_SECRET=SECRET)
    edit = "api/access.py", "return grpc_metadata(self.secret)", 'return grpc_metadata("wrong")'
    with (
        serving(
            with_edited_runtime(repository, tmp_path / "edited", *edit), "--no-checksums", env=environment
        ) as server,
        Client(server.url, secret=SECRET) as client,
    ):
        chunks = list(client.stream("Hi", **PLAIN))
        assert [len(chunk.token_ids) for chunk in chunks] == [16, 16, 8]
        assert client.generate("Hi", **PLAIN | {"draft_tokens": 3}).text == "".join(chunk.text for chunk in chunks)
        assert server.stderr.count("comes in bursts") == 1


@pytest.mark.full
def test_rounds_beside_streams_stops_and_grammars_neither_deadlock_nor_differ(tmp_path):
    with native_server(tmp_path, batch_size=16, **rounds.BUSY) as server:
        assert rounds.check(server, 3000, variants=3)


@pytest.mark.full
def test_the_same_load_deadlocks_the_release_that_streamed_over_bls(tmp_path, capsys):
    with native_server(tmp_path, release=SECOND, batch_size=16, **rounds.BUSY) as server:
        assert not rounds.check(server, 30_000, variants=3, stops=False)
        assert "did not finish" in capsys.readouterr().out
        server.process.wait(30)
        assert "Timeout (0:00:30)!" in server.stderr or "deadlocked" in server.stderr  # from its watchdog


@pytest.mark.full
def test_a_server_ends_cleanly_though_a_stop_keeps_its_engine_from_unloading(tmp_path):
    with native_server(tmp_path) as server:
        with Client(server.url) as client:
            next(client.stream("Hi", **PLAIN | {"max_tokens": 4000}))
        family = server.descendants()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Error" not in server.stderr
        eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), seconds=5)
