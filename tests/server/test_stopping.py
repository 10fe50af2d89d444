"""A request is stopped in band, on a real Triton with two instances of the public model and native engines."""

import asyncio
import json
import queue
import re
import secrets
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc

from compatibility.release import SECOND
from soak import stops
from specserve import AsyncClient, Client, DeadlineExceeded, InvalidRequest, Overloaded
from specserve.client._protocol import encode_request, stop_request
from specserve.launch.cleanup import end_session
from specserve.launch.endpoints import Endpoints
from specserve.runtime.api.streams import is_final
from specserve.runtime.api.wire import STOPPABLE_PREFIX
from support.commands import SPECSERVE, gateway, http, serving
from support.metrics import eventually, metric
from support.native import native_repository, native_server
from support.network import relay, stream_endings

pytestmark = pytest.mark.slow

SLOTS, QUEUE = 10, 2
ENDLESS = {"max_tokens": 8000, "end_id": -1}
CANCELLED = "CANCELLED: The request was cancelled."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with native_server(tmp_path_factory.mktemp("stopping"), batch_size=SLOTS, queue=QUEUE) as server:
        yield server


@pytest.fixture
def watched(server, tmp_path, monkeypatch):
    """A way to the server that records how each stream ends."""
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with relay(server.url, "llm.sock") as relayed:
        yield SimpleNamespace(url="unix:llm.sock", endings=lambda: stream_endings(relayed))
    eventually(lambda: metric(server, "running_requests") == 0, seconds=5)


def new_id():
    return STOPPABLE_PREFIX + secrets.token_hex(16)


@contextmanager
def raw_stream(url):
    """As another program would use Triton. It ends with a half-close, once the test has ended its requests."""
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(url) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests.get, None), timeout=20)

        def generate(request_id, **options):
            request = encode_request("Hi", ENDLESS | options, stream=True)
            request.model_name, request.id = "tiny", request_id
            requests.put(request)

        def stop(request_id):
            requests.put(stop_request("tiny", request_id))

        yield SimpleNamespace(
            generate=generate, stop=stop, read=call.__next__, last=lambda: next(filter(is_final, call))
        )
        requests.put(None)
        list(call)


def by_break(url):
    with Client(url) as client:
        for _ in client.stream("Hi", **ENDLESS):
            break


def by_closing_the_client(url):
    with Client(url) as client:
        next(stream := client.stream("Hi", **ENDLESS))
    del stream


def by_timeout(url):
    with Client(url) as client, pytest.raises(DeadlineExceeded, match=r"within 0\.3 s"):
        client.generate("Hi", timeout=0.3, **ENDLESS)


async def by_async_break(client):
    async for _ in client.stream("Hi", **ENDLESS):
        break


async def by_cancelled_task(client):
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(client.generate("Hi", **ENDLESS), 0.3)


async def by_async_timeout(client):
    with pytest.raises(DeadlineExceeded, match=r"within 0\.3 s"):
        await client.generate("Hi", timeout=0.3, **ENDLESS)


@pytest.mark.parametrize("leave", [by_break, by_closing_the_client, by_timeout])
def test_the_blocking_client_never_resets(watched, leave):
    leave(watched.url)
    assert watched.endings() == ["stopped"]


@pytest.mark.parametrize("leave", [by_async_break, by_cancelled_task, by_async_timeout])
def test_the_async_client_never_resets(watched, leave):
    async def main():
        async with AsyncClient(watched.url) as client:
            await client.generate("Hi", max_tokens=3)
            await leave(client)

    asyncio.run(main())
    assert watched.endings() == ["finished", "stopped"]


def test_closing_a_client_while_its_threads_start_requests_resets_none(watched):
    for _ in range(15):
        with Client(watched.url, "tiny") as client, pytest.raises(InvalidRequest, match="empty"):
            client.generate_many(["a", "b", "c", "", "d", "e"], concurrency=4, **ENDLESS)
    assert set(watched.endings()) == {"stopped", "finished"}


def test_a_stream_that_nobody_reads_is_stopped_at_its_timeout(watched):
    async def main():
        async with AsyncClient(watched.url) as other:
            await anext(unread := other.stream("Hi", timeout=0.5, **ENDLESS))
            await asyncio.to_thread(eventually, lambda: watched.endings() == ["stopped"] * 2, 10)
            with pytest.raises(DeadlineExceeded):
                _ = [chunk async for chunk in unread]

    with Client(watched.url) as client:
        next(stream := client.stream("Hi", timeout=0.5, **ENDLESS))
        asyncio.run(main())
        with pytest.raises(DeadlineExceeded):
            list(stream)


@pytest.mark.parametrize(
    "program",
    [
        "stream = Client(URL).stream('Hi', **ENDLESS)\nnext(stream)",
        "async def main():\n async for _ in AsyncClient(URL).stream('Hi', **ENDLESS): break\nasyncio.run(main())",
        "async def main():\n asyncio.create_task(AsyncClient(URL).generate('Hi', **ENDLESS))\n await asyncio.sleep(1)\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "async break", "async task"],
)
def test_a_program_that_ends_without_closing_its_client_stops_its_stream(watched, program):
    start = f"import asyncio\nfrom specserve import AsyncClient, Client\nURL, ENDLESS = {watched.url!r}, {ENDLESS}\n"
    done = subprocess.run([sys.executable, "-c", start + program], capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr, watched.endings()) == (0, "", ["stopped"])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "closed pipe"], ids=str)
def test_a_command_that_is_interrupted_stops_its_stream(watched, how):
    command = [*SPECSERVE, "generate", "Hi", "--url", watched.url, "--max-tokens", "8000"]

    def heed_signals():  # A shell's background job ignores SIGINT, and nohup ignores SIGHUP.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_signals) as process:
        assert process.stdout.read(1)
        process.stdout.close() if how == "closed pipe" else process.send_signal(how)
        assert b"Traceback" not in process.stderr.read()
    assert watched.endings() == ["stopped"]


def test_the_gateway_stops_the_stream_of_a_caller_that_hangs_up(watched):
    with gateway("--url", watched.url) as api:
        stops.by_hang_up(api, None, 0)
        eventually(lambda: watched.endings() == ["stopped"], seconds=5)


def test_a_stop_passes_a_full_queue_and_is_not_counted(server):
    before = {outcome: metric(server, "requests_total", outcome=outcome) for outcome in ("cancelled", "length")}
    with Client(server.url, retries=0) as client, raw_stream(server.url) as raw:
        ids = [new_id() for _ in range(3 * (SLOTS + QUEUE))]
        for request_id in ids:
            raw.generate(request_id, draft_tokens=2)
        eventually(lambda: metric(server, "running_requests") + metric(server, "queue_depth") == SLOTS + QUEUE)
        with pytest.raises(Overloaded):
            client.generate("Hi")
        for request_id in ids:
            raw.stop(request_id)
    assert metric(server, "running_requests") == metric(server, "queue_depth") == 0
    assert metric(server, "requests_total", outcome="cancelled") >= before["cancelled"] + SLOTS + QUEUE
    assert metric(server, "requests_total", outcome="length") == before["length"]


def assert_stops_find_their_instance(url):
    """Triton's two instances take turns, so the number of requests between a request and its stop decides."""
    with raw_stream(url) as raw, raw_stream(url) as other:
        for between in (0, 1, 2, 3):
            raw.generate(request_id := new_id(), draft_tokens=2)
            raw.read()
            for stopped in [*(new_id() for _ in range(between)), request_id]:
                other.stop(stopped)
                assert not other.last().error_message
            assert raw.last().error_message == CANCELLED


def test_a_stop_finds_the_instance_that_holds_its_request(server):
    assert_stops_find_their_instance(server.url)


@pytest.mark.parametrize("between", [0, 1])
def test_a_stop_that_comes_first_is_remembered(server, between):
    with raw_stream(server.url) as raw:
        for stopped in [request_id := new_id(), *(new_id() for _ in range(between))]:
            raw.stop(stopped)
            raw.last()
        raw.generate(request_id)
        assert raw.last().error_message == CANCELLED


@pytest.mark.parametrize(
    "guessable", ["", "1", f"{STOPPABLE_PREFIX}1", "tenant-a-request-0000000000000000000000000001"]
)
def test_a_request_whose_id_could_be_guessed_cannot_be_stopped(server, guessable):
    with raw_stream(server.url) as victim, raw_stream(server.url) as stranger:
        victim.generate(guessable, max_tokens=60, draft_tokens=0)
        victim.read()
        stranger.stop(guessable)
        assert "32 random hexadecimal digits" in stranger.last().error_message
        assert not victim.last().error_message


def test_a_stop_can_be_sent_over_http(server):
    body = {"id": new_id(), "text_input": "Hi", **ENDLESS}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(http, server.address("HTTP"), "v2/models/tiny/generate", body)
        eventually(lambda: metric(server, "running_requests") == 1)
        assert http(server.address("HTTP"), "v2/models/tiny/generate", {"id": body["id"], "task": "stop"})[0] == 200
        assert json.loads(answer.result()[1]) == {"error": CANCELLED}


def test_a_triton_started_by_hand_stops_requests_too_and_fetches_runs_whole(tmp_path):
    repository, environment = native_repository(tmp_path, batch_size=SLOTS)
    ports = Endpoints(grpc_port=0, http_port=0, metrics_port=0).claimed()
    flags = [f"--{protocol}-port={ports.url(protocol).partition(':')[2]}" for protocol in ports.protocols]
    line = subprocess.check_output([*SPECSERVE, "serve", repository, "--dry-run", *flags], env=environment, text=True)
    line = line.replace("prefix-name=specserve_", f"prefix-name={shlex.quote(tmp_path.name)}")
    with (tmp_path / "log").open("w") as log:
        triton = subprocess.Popen(line, shell=True, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        eventually(lambda: "Started Metrics Service" in (tmp_path / "log").read_text(), seconds=60)
        with Client(ports.url("grpc")) as client:
            chunks = client.stream("Hi", max_tokens=40, end_id=-1, draft_tokens=0)
            assert [len(chunk.token_ids) for chunk in chunks] == [1, 16, 16, 7]
        assert_stops_find_their_instance(ports.url("grpc"))
    finally:
        end_session(triton.pid)
        triton.wait()
        for region in Path("/dev/shm").glob(f"{tmp_path.name}*"):
            region.unlink()


@pytest.mark.full
def test_a_server_that_knows_no_stop_still_frees_the_slot(tmp_path):
    with native_server(tmp_path, release=SECOND, batch_size=1) as old, Client(old.url, timeout=10) as client:
        with closing(client.stream("Hi", draft_tokens=8, **ENDLESS)) as stream:
            next(stream)
        assert client.generate("Hi", max_tokens=2, end_id=-1).token_ids


@pytest.mark.full
def test_streams_that_are_left_early_in_every_way_leave_the_server_answering(tmp_path):
    with native_server(tmp_path, "--openai-port", 0, batch_size=16, **stops.WIDENED) as server:
        assert stops.check(server, 250)


@pytest.mark.full
def test_the_release_that_reset_its_streams_hangs_or_crashes_there(tmp_path):
    repository, environment = native_repository(tmp_path, release=SECOND, batch_size=16, **stops.WIDENED)
    program = f"""
from concurrent.futures import ThreadPoolExecutor
import sys, specserve
client = specserve.Client(sys.argv[1], retries=0, timeout=5)
def leave(number):
    next(client.stream("Hi", draft_tokens=4 * (number % 2), **{ENDLESS}))
list(ThreadPoolExecutor({stops.CALLERS}).map(leave, range(1000)))
"""
    with serving(repository, env=environment) as server:
        done = subprocess.run([sys.executable, "-c", program, server.url], env=environment, capture_output=True)
        assert re.search(rb"errors\.(DeadlineExceeded|Unavailable): ", done.stderr)
