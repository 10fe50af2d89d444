"""Notices two of Triton's failures that neither its log nor its health routes show."""

import http.client
import re
import threading
from contextlib import closing

import grpc
from tritonclient.grpc import service_pb2_grpc

from ..runtime.api.access import OwnPort
from .endpoints import LOOPBACK

# Several short probes must fail in a row, so that one pause of the whole machine is not taken for a hang.
_PAUSE_SECONDS, _PROBE_SECONDS, _FAILED_PROBES = 5.0, 10.0, 3
HUNG_MESSAGE = (
    f"Triton has answered no gRPC stream for {_FAILED_PROBES * _PROBE_SECONDS:g} s, so it was stopped. A client that "
    "cancels a stream, or is killed during one, can deadlock it. Restart the server, and let such callers use "
    "specserve's client or the gateway, which stop a request without cancelling its stream."
)
PAUSED_MESSAGE = (
    "The model's Python process crashed after a pause. If it is stopped for over a second while a request arrives, "
    "Triton frees that request, and the process uses it when it resumes. Look for what paused it, such as swapping, "
    "a tight CPU limit, a debugger or a frozen container, and restart the server."
)


def has_failed_requests(metrics_port: int, model: str) -> bool:
    """Whether Triton has given up on passing a request to the model's process. Our own errors are not counted there."""
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, metrics_port, timeout=1)) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode(errors="replace")
    except (OSError, http.client.HTTPException):
        return False
    labels = f'(?=[^}}]*model="{re.escape(model)}")(?=[^}}]*reason="BACKEND")'
    return bool(re.search(rf"^nv_inference_request_failure{{{labels}.*}} [1-9]", metrics, re.MULTILINE))


class StreamWatch:
    """One thread serves all of Triton's gRPC streams, and a client that resets its stream can deadlock it for good."""

    def __init__(self, port: OwnPort) -> None:
        self.have_hung = False
        self._port = port
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="specserve-liveness", daemon=True)

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        with self._port.channel(grpc, grpc) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            while not (self.have_hung or self._closed.wait(_PAUSE_SECONDS)):
                self.have_hung = all(self._times_out(stub) for _ in range(_FAILED_PROBES))

    def _times_out(self, stub: service_pb2_grpc.GRPCInferenceServiceStub) -> bool:
        """A stream without requests needs only that thread, so it neither waits for a model nor counts in a metric."""
        call = stub.ModelStreamInfer(iter(()), timeout=_PROBE_SECONDS, metadata=self._port.metadata)
        return bool(call.code() == grpc.StatusCode.DEADLINE_EXCEEDED)
