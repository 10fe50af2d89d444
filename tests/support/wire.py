"""Converts between gRPC's messages and the arrays that a model sees, as Triton does."""

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype, serialize_byte_tensor, triton_to_np_dtype


def input_arrays(message):
    arrays = {}
    for tensor, raw in zip(message.inputs, message.raw_input_contents, strict=True):
        is_text = tensor.datatype == "BYTES"
        array = deserialize_bytes_tensor(raw) if is_text else np.frombuffer(raw, triton_to_np_dtype(tensor.datatype))
        arrays[tensor.name] = array.reshape(tensor.shape)
    return arrays


def response_message(arrays):
    response = service_pb2.ModelStreamInferResponse()
    for name, array in arrays.items():
        datatype = np_to_triton_dtype(array.dtype)
        response.infer_response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        raw = serialize_byte_tensor(array).item() if datatype == "BYTES" else array.tobytes()
        response.infer_response.raw_output_contents.append(raw)
    return response
