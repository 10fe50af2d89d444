"""Replicas behind one name, and several models behind one gateway. The servers are real, and the resolver is not."""

import asyncio
import gc
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from starlette.testclient import TestClient

from specserve import AsyncClient, Client, DeadlineExceeded, InvalidRequest, Reply, Tls, Unavailable
from specserve.client import _replicas
from specserve.gateway.app import make_app
from support.certificates import issue
from support.commands import build_repository, gateway, http, serving
from support.metrics import eventually, metric
from support.network import Names, relay

pytestmark = pytest.mark.slow

SHORT = {"max_tokens": 2, "end_id": -1, "draft_tokens": 0}
ENDLESS = SHORT | {"max_tokens": 30000}
PROBE = {"text_input": "Hi", "max_tokens": 1}


@pytest.fixture
def names(monkeypatch):
    return Names(monkeypatch)


@pytest.fixture
def frequent_lookups(monkeypatch):
    monkeypatch.setattr(_replicas, "LOOKUP_SECONDS", 0.02)


@pytest.fixture(scope="module")
def steady(tiny_repository):
    """It has the model `tiny`. The other servers take its port, on addresses of their own."""
    with serving(tiny_repository, "--host", "127.0.0.1") as server:
        server.port = int(server.url.split(":")[1])
        yield server


@pytest.fixture(scope="module")
def other_repository(tmp_path_factory, tiny_draft):
    return build_repository(tmp_path_factory.mktemp("other"), tiny_draft, name="other", limits={"max_seq_len": 512})


@pytest.fixture(scope="module")
def other(steady, other_repository):
    with serving(other_repository, "--host", "127.0.0.9", "--grpc-port", steady.port) as server:
        yield server


@contextmanager
def replicas(repository, port, *hosts):
    """They start side by side."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(repository, "--host", host, "--grpc-port", port, wait=False)) for host in hosts
        ]
        for server in servers:
            server.ready_line = server.process.stdout.readline()
            assert server.ready_line.startswith("Ready: "), server.stderr
        yield servers


def connected_hosts(port):
    connections = psutil.Process().net_connections("tcp")
    return {
        each.raddr.ip.removeprefix("::ffff:")
        for each in connections
        if each.status == psutil.CONN_ESTABLISHED and each.raddr.port == port
    }


def test_no_request_fails_while_one_of_two_replicas_behind_a_name_drains(names, steady, tiny_repository):
    names["llm.test"] = ["127.0.0.2", "127.0.0.1"]
    url = f"llm.test:{steady.port}"
    with replicas(tiny_repository, steady.port, "127.0.0.2") as (draining,), Client(url, retries=0) as client:
        assert client.url == url
        held = client.stream("Hi", **ENDLESS)  # It keeps the drain going.
        next(held)
        assert metric(draining, "running_requests") == 1
        draining.process.send_signal(signal.SIGTERM)
        eventually(lambda: "shutting down" in http(draining.address("HTTP"), "v2/models/tiny/generate", PROBE)[1])
        served, refused = metric(steady, "requests_total"), metric(draining, "requests_total")
        assert len(client.generate_many(["Hi"] * 315, concurrency=4, **SHORT)) == 315
        eventually(lambda: metric(steady, "requests_total") == served + 315)
        assert 0 < metric(draining, "requests_total") - refused < 60
        client.check_health()
        held.close()
        assert draining.process.wait(60) == 0


@pytest.mark.full
def test_a_rolling_replacement_of_both_replicas_fails_none_of_2000_requests(names, steady, tiny_repository):
    hosts = [f"127.0.0.{number}" for number in (2, 3, 4, 1)]
    names["llm.test"], replaced, answers = hosts[:2], threading.Event(), []

    async def load():
        async def work(number):
            # It goes on past 2,000 if the replacement takes longer.
            while len(answers) < 2000 or not replaced.is_set():
                if number % 2:
                    reply = await client.generate("Hi", **SHORT)
                else:
                    reply = Reply.from_chunks([chunk async for chunk in client.stream("Hi", **SHORT)])
                answers.append(tuple(reply.token_ids))

        async with AsyncClient(f"llm.test:{steady.port}", retries=1) as client:
            await asyncio.gather(*map(work, range(8)))

    def wait_for(condition):
        eventually(lambda: condition() or (running.done() and running.result()), 120)

    with replicas(tiny_repository, steady.port, *hosts[:3]) as started, ThreadPoolExecutor(1) as pool:
        servers, before = [*started, steady], metric(steady, "requests_total")
        running = pool.submit(asyncio.run, load())
        try:
            for step in range(2):
                old, new = servers[step], servers[step + 2]
                wait_for(lambda old=old: metric(old, "requests_total") > 100)
                # As in a cluster, the name goes on giving the old address after its server is told to stop.
                names["llm.test"] = hosts[step : step + 3]
                old.process.send_signal(signal.SIGTERM)
                assert old.process.wait(60) == 0
                names["llm.test"] = hosts[step + 1 : step + 3]
                wait_for(lambda new=new: metric(new, "requests_total") > 20 + (before if new is steady else 0))
        finally:
            replaced.set()
        running.result()
    assert len(answers) >= 2000
    assert [len(tokens) for tokens in set(answers)] == [2]


def test_a_vanished_address_keeps_its_stream_and_is_closed_after_it(names, frequent_lookups, steady, other):
    gc.collect()  # The finished calls of an earlier test's async client hold its sockets until they are collected.
    assert not connected_hosts(steady.port)
    names["llm.test"] = ["127.0.0.1"]
    with Client(f"llm.test:{steady.port}", retries=0) as client:
        stream = client.stream("Hi", **SHORT | {"max_tokens": 300})
        chunks = [next(stream)]
        names["llm.test"], client.model = ["127.0.0.9"], "other"

        def has_moved():
            try:
                return client.describe().name == "other"
            except InvalidRequest:
                return False

        eventually(has_moved)
        assert has_moved()
        assert connected_hosts(steady.port) == {"127.0.0.1", "127.0.0.9"}
        assert len(Reply.from_chunks([*chunks, *stream]).token_ids) == 300
        eventually(lambda: has_moved() and connected_hosts(steady.port) == {"127.0.0.9"})


def test_the_last_answer_stands_while_the_resolver_fails_or_hangs(names, frequent_lookups, steady):
    url = f"llm.test:{steady.port}"

    async def ask():
        async with AsyncClient(url, retries=0) as client:
            with pytest.raises(Unavailable, match=rf"{url}: its name has no address \(.*not known"):
                await client.generate("Hi", **SHORT)
        names["llm.test"] = ["127.0.0.1"]
        names.answering.clear()
        async with AsyncClient(url, retries=0) as client:
            with pytest.raises(DeadlineExceeded, match=f"Looking up {url}"):
                await client.generate("Hi", timeout=0.05, **SHORT)
            asyncio.get_running_loop().call_later(0.05, names.answering.set)  # A blocked loop would never do it.
            await client.generate("Hi", timeout=30, **SHORT)
            del names["llm.test"]
            while names.failures < 4:
                await client.generate("Hi", **SHORT)
            names.answering.clear()
            for _ in range(20):
                await client.generate("Hi", timeout=30, **SHORT)
            names.answering.set()

    asyncio.run(ask())


def test_addresses_that_do_not_listen_or_lack_the_model_cost_no_retry(names, steady, other):
    names["llm.test"] = ["127.0.0.8", "127.0.0.9", "127.0.0.1"]
    with Client(f"llm.test:{steady.port}", "tiny", retries=0) as client:
        assert client.generate("Hi", **SHORT).token_ids
    names["llm.test"].pop(0)
    with Client(f"llm.test:{steady.port}", "absent") as client, pytest.raises(InvalidRequest, match="absent"):
        client.generate("Hi")


@pytest.mark.parametrize("form", ["localhost:{}", "dns:///llm.test:{}", "ipv4:127.0.0.8:{0},127.0.0.1:{0}"])
def test_other_forms_of_address(names, steady, form):
    names["llm.test"] = ["127.0.0.1"]
    with Client(form.format(steady.port), retries=0) as client:
        assert client.describe().name == "tiny"


def test_a_unix_socket(steady, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with relay(steady.url, "llm.sock"), Client("unix:llm.sock", retries=0) as client:
        assert client.describe().name == "tiny"


def test_a_request_whose_connection_breaks_while_it_is_sent_goes_to_another_replica(steady, tmp_path, monkeypatch):
    """The prompt is larger than the sockets' buffers, so the write itself fails. Only a server can call it too long."""

    async def ask(urls, error):
        async with AsyncClient(urls, "tiny", retries=0) as client:
            with pytest.raises(error):
                await client.generate("Hi " * 3_000_000)

    monkeypatch.chdir(tmp_path)
    with relay(steady.url, "breaking.sock", breaks_after=5000):
        for _ in range(5):
            asyncio.run(ask("unix:breaking.sock", Unavailable))
            asyncio.run(ask(["unix:breaking.sock", steady.url], InvalidRequest))


def test_a_proxy_is_given_the_name_unless_the_name_is_exempt(names, steady, monkeypatch):
    url = f"llm.test:{steady.port}"
    with relay(steady.url) as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        with Client(url, retries=0) as client:
            assert client.describe().name == "tiny"
        monkeypatch.setenv("no_proxy", "example.test, llm.test")
        names["llm.test"] = ["127.0.0.1"]
        with Client(url, retries=0) as client:
            assert client.describe().name == "tiny"
        assert (proxy.asked, names.failures) == ([url], 0)


def test_a_server_is_told_the_name_and_not_its_address(names):
    names["llm.test"] = ["127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url, received = f"llm.test:{listener.getsockname()[1]}", b""
        listener.settimeout(30)
        with Client(url, retries=0) as client:
            pool.submit(client.describe)
            with listener.accept()[0] as connection:
                connection.settimeout(30)
                connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # HTTP/2's SETTINGS, with none in it
                while b"user-agent" not in received and (data := connection.recv(4096)):
                    received += data
    assert b":authority" + bytes([len(url)]) + url.encode() in received


def test_a_certificate_is_checked_against_the_name(names, other_repository, tmp_path):
    names["llm.test"] = names["wrong.test"] = ["127.0.0.1"]
    authority = issue(tmp_path, "authority")
    ours = issue(tmp_path, "llm.test", authority)
    with serving(other_repository, "--tls-cert", ours.cert, "--tls-key", ours.key) as server:

        def name_of(host, server_name=None):
            tls = Tls(authority.cert, server_name=server_name)
            with Client(server.url.replace("127.0.0.1", host), tls=tls, retries=0) as client:
                return client.describe().name

        assert name_of("llm.test") == name_of("wrong.test", "llm.test") == "other"
        with pytest.raises(Unavailable, match=r"Cannot reach wrong\.test:\d+ at 127\.0\.0\.1"):
            name_of("wrong.test")
        server.descendants()[0].kill()  # This is quicker than a drain.


def test_a_gateway_routes_by_model_as_a_second_model_comes_and_goes(steady, other_repository):
    def call(route, body=None):
        status, text = http(front.address("OpenAI"), route, body)
        return status, json.loads(text)

    def complete(model):
        return call("v1/completions", {"model": model, "prompt": "Hi", "max_tokens": 2})

    def listed():
        return {model["id"]: model["max_model_len"] for model in call("v1/models")[1]["data"]}

    with gateway("--url", f"{steady.url},127.0.0.6:{steady.port}") as front:
        assert listed() == {"tiny": 32768}
        assert "no answer from 1 of its model servers" in complete("other")[1]["error"]["message"]
        with replicas(other_repository, steady.port, "127.0.0.6") as (second,):
            eventually(lambda: listed() == {"other": 512, "tiny": 32768})
            before = metric(steady, "requests_total")
            assert {complete(model)[0] for model in ["tiny"] * 6 + ["other", "tiny-draft"] * 5} == {200}
            eventually(lambda: (metric(steady, "requests_total"), metric(second, "requests_total")) == (before + 6, 10))
            assert call("v1/models/other")[1]["root"] == "tiny-draft"
            assert call("tokenize", {"model": "other", "prompt": "Hi"})[1]["max_model_len"] == 512
            for model, status, words in [
                ("gpt-4", 404, "There is no model 'gpt-4'. This server has other, tiny."),
                (None, 400, "model is missing, and this server has several models: other, tiny. Name one of them."),
            ]:
                told, answer = complete(model)
                assert (told, answer["error"]["message"], answer["error"]["param"]) == (status, words, "model")
            second.descendants()[0].kill()
        eventually(lambda: list(listed()) == ["tiny"])
        assert (complete("other")[0], complete("tiny")[0], call("health")[0]) == (503, 200, 200)


def test_a_gateway_follows_the_models_behind_a_name(names, steady, other):
    names["llm.test"] = ["127.0.0.1"]
    url = f"llm.test:{steady.port}"

    def status(web, model):
        return web.post("/v1/completions", json={"model": model, "prompt": "Hi", "max_tokens": 2}).status_code

    def listed(web):
        return [model["id"] for model in web.get("/v1/models").json()["data"]]

    with TestClient(make_app(AsyncClient(url))) as web:
        assert (status(web, None), status(web, "other"), listed(web)) == (200, 404, ["tiny"])
        names["llm.test"] = ["127.0.0.1", "127.0.0.9"]
        eventually(lambda: status(web, "other") == 200)
        with TestClient(make_app(AsyncClient(url, "other"))) as pinned:
            assert [status(pinned, model) for model in (None, "other", "other", "tiny")] == [200, 200, 200, 404]
        names["llm.test"] = ["127.0.0.9"]
        eventually(lambda: listed(web) == ["other"])
        assert (status(web, None), status(web, "tiny")) == (200, 404)
