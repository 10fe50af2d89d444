"""Callers that stall, on real sockets. The limit under test is short, and the others outlast the test."""

import asyncio
import gc
import json
import os
import resource
import select
import signal
import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPResponse

import pytest

from gateway.canned import Stub, finished
from specserve.gateway.app import make_app
from specserve.gateway.limits import MAX_HEADER_BYTES, Limits
from specserve.gateway.server import GatewayServer
from specserve.launch.endpoints import listen
from specserve.launch.security import Security
from specserve.runtime.api.results import Chunk
from support.certificates import issue
from support.commands import gateway

GUARD, SHORT, MIB = 30, 0.3, 2**20
PATIENT = Limits(header_seconds=600, body_seconds=600, idle_seconds=600, send_seconds=600)
HALF_OF_HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-"
NO_ROUTE = b"GET /nothing HTTP/1.1\r\nHost: a\r\n\r\n"


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % length


def request(prompt="Hi", size=0, **fields):
    body = json.dumps({"prompt": prompt, **fields}).ljust(size).encode()
    return head(len(body)) + body


class Model(Stub):
    """It answers the prompt "wait" once it is told to, and writes without end for "endless"."""

    def __init__(self, chunks=()):
        super().__init__(chunks)
        self.began, self.may_answer, self.ended = threading.Event(), threading.Event(), threading.Event()

    async def answer(self, prompt, options):
        try:
            while prompt == "wait" and not self.may_answer.is_set():
                self.began.set()
                await asyncio.sleep(0.01)
            while prompt == "endless":
                yield Chunk("a" * 20_000)
                await asyncio.sleep(0)
        finally:
            self.ended.set()
        async for chunk in super().answer(prompt, options):
            yield chunk


class Callers(ExitStack):
    def __init__(self, port, tls=None):
        super().__init__()
        self.port, self.tls = port, tls

    def connect(self, data=b"", shakes_hands=True):
        caller = self.enter_context(socket.socket())
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        caller.settimeout(GUARD)
        caller.connect(("127.0.0.1", self.port))
        if self.tls and shakes_hands:
            caller = self.enter_context(self.tls.wrap_socket(caller, server_hostname="localhost"))
        caller.sendall(data)
        return caller

    def status(self, data):
        return answer(self.connect(data))[0]


@contextmanager
def running(model=None, authority=None, **limits):
    limits, security, tls = replace(PATIENT, **limits), Security(), None
    if authority:
        own = issue(authority.cert.parent, "localhost", authority)
        security, tls = Security(None, own.cert, own.key), ssl.create_default_context(cafile=authority.cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with listen("127.0.0.1", 0, "") as listener:
        server = GatewayServer(make_app((model or Model()).client(), limits=limits), listener, security, limits)
        server.start()
        try:
            with Callers(listener.getsockname()[1], tls) as callers:
                callers.server = server
                yield callers
        finally:
            server.stop()


@pytest.fixture(params=["plain", "tls"])
def authority(request, tmp_path):
    return issue(tmp_path, "authority") if request.param == "tls" else None


def answer(caller):
    with closing(HTTPResponse(caller)) as response:
        response.begin()
        return response.status, response.read()


def read_to_end(caller):
    """This raises TimeoutError if the gateway leaves the connection open."""
    data = b""
    with suppress(ConnectionResetError):
        while part := caller.recv(MIB):
            data += part
    return data


def has_news(caller, seconds=0):
    poll = select.poll()
    poll.register(caller, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def drip(caller):
    """Send a byte at a time, far more often than any limit, until the gateway reacts."""
    deadline = time.monotonic() + GUARD
    with suppress(ConnectionError):
        while not has_news(caller, SHORT / 10):
            assert time.monotonic() < deadline
            caller.sendall(b"a")


def test_340_idle_half_sent_or_stalled_connections_are_closed():
    with running(header_seconds=2, body_seconds=SHORT, idle_seconds=SHORT) as callers:
        starts = [b""] * 100 + [HALF_OF_HEADERS] * 100 + [NO_ROUTE] * 100 + [head(15 * MIB) + b" " * 10**5] * 40
        stalled = [callers.connect(start) for start in starts]
        assert callers.status(request()) == 200
        assert [read_to_end(caller)[9:12] for caller in stalled] == [b""] * 200 + [b"404"] * 100 + [b"408"] * 40


def test_dripping_gains_no_time():
    with running(header_seconds=2 * SHORT, body_seconds=SHORT) as callers:
        first = callers.connect(HALF_OF_HEADERS)
        drip(first)
        later = callers.connect(NO_ROUTE)
        assert answer(later)[0] == 404
        later.sendall(HALF_OF_HEADERS)
        drip(later)
        assert read_to_end(first) == read_to_end(later) == b""
        drip(upload := callers.connect(head(15 * MIB) + b" " * MIB))
        assert b"seconds late" in read_to_end(upload)


def test_a_tls_handshake_has_the_time_of_the_headers(tmp_path):
    with running(authority=issue(tmp_path, "authority"), header_seconds=SHORT) as callers:
        stalled = [callers.connect(start, shakes_hands=False) for start in (b"", b"\x16\x03\x01")]
        assert [read_to_end(caller)[:1] in (b"", b"\x15") for caller in stalled] == [True, True]  # at most an alert


def test_headers_and_bodies_that_are_too_long_are_refused_before_they_end():
    with running() as callers:
        assert callers.status(HALF_OF_HEADERS.ljust(MAX_HEADER_BYTES + 1, b"a")) == 400
        assert callers.status(head(17 * MIB)) == 413


def test_a_steady_upload_a_slow_model_and_a_slow_reader_outlast_every_limit(tmp_path):
    model, limit = Model(finished(Chunk("a" * 3 * MIB))), 1
    seconds = dict.fromkeys(("header_seconds", "body_seconds", "idle_seconds", "send_seconds"), limit)
    with running(model, issue(tmp_path, "authority"), **seconds) as callers:
        data, caller = request("wait", size=200_000), callers.connect()
        for start in range(0, len(data), 10_000):
            caller.sendall(data[start : start + 10_000])
            time.sleep(limit / 15)
        time.sleep(1.2 * limit)
        model.may_answer.set()
        with closing(HTTPResponse(caller)) as response:
            response.begin()
            parts = []
            while part := response.read(2**16):
                parts.append(part)
                time.sleep(limit / 35)
    assert json.loads(b"".join(parts))["choices"][0]["text"] == "a" * 3 * MIB


def test_a_caller_that_stops_reading_loses_its_answer(authority):
    with running(model := Model(), authority, send_seconds=SHORT) as callers:
        caller = callers.connect(request("endless", stream=True))
        assert model.ended.wait(GUARD)
        assert read_to_end(caller).startswith(b"HTTP/1.1 200")


def test_stalled_uploads_stay_within_the_budget_and_leave_room_for_smaller_ones():
    with running(body_memory_bytes=4 * MIB) as callers:
        uploads = [callers.connect(head(15 * MIB) + b" " * MIB) for _ in range(10)]
        deadline = time.monotonic() + GUARD
        while len(refused := [caller for caller in uploads if has_news(caller, 0.005)]) < 7:
            assert time.monotonic() < deadline
        assert {answer(caller)[0] for caller in refused} == {429}
        assert callers.status(request(size=MIB // 4)) == 200


def test_a_body_counts_until_it_is_answered_and_a_small_one_is_never_refused():
    with running(model := Model(), body_memory_bytes=1) as callers:
        first = callers.connect(request("wait", size=MIB))
        assert model.began.wait(GUARD)
        assert [callers.status(request(size=size)) for size in (10**5, 6 * 10**4)] == [429, 200]
        model.may_answer.set()
        assert answer(first)[0] == 200
        first.sendall(request(size=MIB))
        assert answer(first)[0] == 200


@pytest.mark.parametrize("start", [b"", head(100)], ids=["silent", "body"])
def test_at_the_limit_a_stalled_connection_gives_way_and_a_running_request_does_not(start):
    with running(model := Model(), connections=2) as callers:
        served = callers.connect(request("wait"))
        assert model.began.wait(GUARD)
        stalled = callers.connect(start)
        assert callers.status(request()) == 200
        assert read_to_end(stalled) == b""
        model.may_answer.set()
        assert answer(served)[0] == 200


def test_stopping_ends_every_connection_and_request(authority, capfd):
    with running(model := Model(), authority) as callers:
        stalled = [callers.connect(start) for start in (HALF_OF_HEADERS, head(100), request("endless", stream=True))]
        stalled += [callers.connect(shakes_hands=False), callers.connect(request("wait"))]
        assert model.began.wait(GUARD)
        callers.server.stop()
        callers.server._thread.join(GUARD)
        assert not callers.server._thread.is_alive()
        assert [read_to_end(caller)[9:12] for caller in stalled] == [b"", b"", b"200", b"", b""]
    assert capfd.readouterr().err == ""


def test_a_drain_waits_for_answers_and_not_for_idle_connections(authority):
    with running(model := Model(), authority) as callers:
        assert answer(callers.connect(NO_ROUTE))[0] == 404
        silent, served = callers.connect(shakes_hands=False), callers.connect(request("wait"))
        assert model.began.wait(GUARD)
        deadline = time.monotonic() + 20  # asyncio waits 30 seconds for a TLS goodbye.

        def give_up():
            if has_news(silent):
                model.may_answer.set()
            assert time.monotonic() < deadline

        callers.server.stop(give_up)
        assert answer(served)[0] == 200


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Only Linux can limit another process.")
def test_the_command_takes_its_flags_survives_a_lack_of_descriptors_and_ends_on_ctrl_c():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = ("--url", f"127.0.0.1:{deaf.getsockname()[1]}", "--header-timeout", 600, "--body-timeout", SHORT)
        with gateway(*flags) as front, Callers(int(front.address("OpenAI").rpartition(":")[2])) as callers:
            assert b"0.3 seconds late" in read_to_end(callers.connect(head(100)))
            most = len(os.listdir(f"/proc/{front.process.pid}/fd")) + 20
            resource.prlimit(front.process.pid, resource.RLIMIT_NOFILE, (most, most))
            for _ in range(30):
                callers.connect(HALF_OF_HEADERS)
            assert callers.status(NO_ROUTE) == 404
            front.process.send_signal(signal.SIGINT)
            assert front.process.wait(GUARD) == 0
            (warning,) = front.stderr.splitlines()
            assert "ulimit -n" in warning


@pytest.mark.parametrize("fault", [{"temperature": -1}, {"n": 0}])
def test_refused_bodies_do_not_wait_for_pythons_collector(fault):
    data = request("a" * MIB, **fault)
    with running() as callers, ExitStack() as undo:
        gc.disable()
        undo.callback(gc.enable)
        tracemalloc.start()
        undo.callback(tracemalloc.stop)
        assert [callers.status(data) for _ in range(6)] == [400] * 6
        assert callers.status(NO_ROUTE) == 404
        assert tracemalloc.get_traced_memory()[0] < 4 * MIB
