"""Collects the nodes of an ONNX graph, streaming its large tensors to a file beside it.

No build uses this. It stays for programs that were written against release 0.1.0.
"""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_DATA_FILE = "weights.bin"
_INLINE_BYTES = 1024
_ALIGNMENT = 65536  # so that the runtime can map each tensor, whatever the page size
_CONTRIB_OPS = {"GroupQueryAttention", "MatMulIntegerToFloat", "SkipSimplifiedLayerNormalization"}


class GraphWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._graph = onnx.GraphProto(name="decoder")
        self._numbers = count()
        self._shared: dict[tuple[Any, ...], str] = {}

    def input(self, name: str, dtype: type, shape: Sequence[int | str]) -> str:
        self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, shape: Sequence[int | str]) -> str:
        self._graph.output.append(_value_info(name, np.float32, shape))
        return name

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        """A small tensor, stored once however often it is asked for."""
        array: NDArray[Any] = np.asarray(value, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self.weight(array)
        return self._shared[key]

    def weight(self, array: NDArray[Any]) -> str:
        name = f"w{next(self._numbers)}"
        if array.nbytes <= _INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        with (self._folder / _DATA_FILE).open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": _DATA_FILE, "offset": file.tell(), "length": array.nbytes}
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
        tensor = self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def node(self, op: str, *inputs: str, extra: Sequence[str] = (), out: str = "", **attributes: Any) -> str:
        """Add a node and return the name of its first output. `extra` names its other outputs."""
        out = out or self.name()
        domain = "com.microsoft" if op in _CONTRIB_OPS else ""
        self._graph.node.append(helper.make_node(op, inputs, [out, *extra], out, domain=domain, **attributes))
        return out

    def save(self) -> None:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10, producer_name="specserve")
        (self._folder / "model.onnx").write_bytes(model.SerializeToString())


def _value_info(name: str, dtype: type, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
