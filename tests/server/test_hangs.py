"""A server that has hung or paused is noticed, by `serve`, by `health` and by the client."""

import os
import signal
import time

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from specserve import Client, Unavailable
from support.commands import cli, serving
from support.leftovers import named

pytestmark = pytest.mark.slow


@pytest.mark.full
def test_serve_and_health_notice_within_a_minute_that_triton_serves_no_stream(tiny_repository, monkeypatch):
    """The thread that serves all streams writes the error for an unknown model itself, and so sleeps for the delay."""
    monkeypatch.setenv("TRITONSERVER_DELAY_GRPC_RESPONSE", "600000")
    with serving(tiny_repository) as server, grpc.insecure_channel(server.url) as channel:
        stub, started = service_pb2_grpc.GRPCInferenceServiceStub(channel), time.monotonic()
        stuck = stub.ModelStreamInfer(iter([service_pb2.ModelInferRequest(model_name="unknown")]))
        assert "did not finish within 5 s" in cli("health", "--url", server.url, "--timeout", 5, status=1).stderr
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert server.process.wait(60 - (time.monotonic() - started)) == 1
        assert "Triton has answered no gRPC stream" in server.stderr
        stuck.cancel()


@pytest.mark.full
def test_a_short_pause_of_triton_is_no_hang(tiny_repository):
    with serving(tiny_repository) as server:
        (triton,) = named(server, "tritonserver")
        triton.suspend()
        time.sleep(17)  # At least one probe times out.
        triton.resume()
        time.sleep(1)
        cli("health", "--url", server.url)


@pytest.mark.full
def test_a_stream_from_a_frozen_server_fails_within_fifty_seconds(tiny_repository):
    with serving(tiny_repository) as server, Client(server.url, timeout=50) as client:
        next(stream := client.stream("Hi", max_tokens=30000, end_id=-1, draft_tokens=0))
        frozen = [server.process.pid, *(process.pid for process in server.descendants())]
        for pid in frozen:  # `serve` is among them, or it would end the server first.
            os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(Unavailable, match="Cannot reach"):  # Noticing it too late is DeadlineExceeded.
                list(stream)
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)


def test_serve_names_a_pause_of_the_models_process_as_the_cause_of_its_crash(tiny_repository):
    with serving(tiny_repository) as server, Client(server.url, retries=0) as client:
        client.generate("Hi", max_tokens=1)
        (stub,) = named(server, "triton_python")
        stub.suspend()
        with pytest.raises(Unavailable, match="not healthy"):
            client.generate("Hi", max_tokens=1)
        time.sleep(0.2)
        stub.resume()
        assert server.process.wait(30) == 1
        assert "crashed after a pause" in server.stderr
        assert "out of memory" not in server.stderr
