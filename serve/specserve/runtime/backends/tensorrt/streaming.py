"""Streams an engine's tokens over Triton's own gRPC port. It is imported only where `serve` has named that port."""

from functools import partial
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from ...api.access import OwnPort
from ...api.streams import AsyncStream
from . import requests
from .requests import Tensors


class Streamer:
    PortError: type[Exception] = grpc.RpcError

    def __init__(self, port: OwnPort, name: str) -> None:
        self._port, self._name = port, name
        self._method: Any = None
        self._unended: set[AsyncStream] = set()

    def open(self, tensors: Tensors, call_id: str) -> AsyncStream:
        if self._method is None:  # An asyncio channel belongs to the loop that made it, so it is not made earlier.
            self._channel = self._port.channel(grpc, grpc.aio)
            stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
            self._method = partial(stub.ModelStreamInfer, metadata=self._port.metadata)
        request = self._message(tensors, call_id)
        return AsyncStream(self._method, request, lambda: self._message(requests.stop(), call_id), self._unended)

    @staticmethod
    def tokens_in(response: Any) -> list[int]:
        if response.error_message:
            raise RuntimeError(response.error_message)
        message = response.infer_response
        pairs = zip(message.outputs, message.raw_output_contents, strict=True)
        return requests.tokens_in({output.name: np.frombuffer(raw, np.int32) for output, raw in pairs})

    def _message(self, tensors: Tensors, call_id: str) -> Any:
        message = service_pb2.ModelInferRequest(model_name=self._name, id=call_id)
        for name, value in tensors.items():
            message.inputs.add(name=name, datatype=np_to_triton_dtype(value.dtype), shape=value.shape)
            message.raw_input_contents.append(value.tobytes())
        for name in requests.OUTPUTS:
            message.outputs.add(name=name)
        return message
