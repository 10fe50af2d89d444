"""Notices a Triton whose gRPC streams have hung.

One thread serves all streams, and a client that resets its stream can deadlock that thread for good. Triton's own
health routes are served by other threads, and go on saying that it is live.
"""

import threading

import grpc
from tritonclient.grpc import service_pb2_grpc

from ..runtime.api.access import OwnPort

# Several short probes must fail in a row, so that one pause of the whole machine is not taken for a hang.
_PAUSE_SECONDS, _PROBE_SECONDS, _FAILED_PROBES = 5.0, 10.0, 3
HUNG_MESSAGE = (
    f"Triton has answered no gRPC stream for {_FAILED_PROBES * _PROBE_SECONDS:g} s, so it was stopped. A client that "
    "cancels a stream, or is killed during one, can deadlock it. Restart the server, and let such callers use "
    "specserve's client or the gateway, which stop a request without cancelling its stream."
)


class StreamWatch:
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
