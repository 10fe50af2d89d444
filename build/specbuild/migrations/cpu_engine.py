"""Converts a cpu engine of format 1, which is an ONNX graph. Its weights are the same as those of format 2."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from specserve.runtime.backends.cpu.stored import (
    PLACES,
    SPEC_FILE,
    Place,
    Tensors,
    blaming_damage,
    narrowest,
    write_engine_files,
)

from . import GRAPH_FILE

_MATRICES = ("qkv", "output", "gate_up", "down")
_NORM_GAINS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}  # which input has the gain


def converted_spec(folder: Path) -> dict[str, Any]:
    """What `convert_engine` would write about the model's shape."""
    with blaming_damage(folder):
        return _read(folder)[0]


def convert_engine(folder: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with blaming_damage(folder):
        spec, tensors = _read(folder)

    def read(name: str) -> NDArray[Any]:
        with blaming_damage(folder):  # Only reading is wrapped, so that a full disk is not reported as damage.
            return tensors[name]()

    write_engine_files(out, spec, ((name, read(name)) for name in tensors))


def _read(folder: Path) -> tuple[dict[str, Any], Tensors]:
    """Return the spec with what only the graph says, and the tensors. They are known by their order in the graph."""
    spec = json.loads((folder / SPEC_FILE).read_bytes())
    try:
        graph = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph
    except DecodeError as error:
        raise ValueError("model.onnx is not an ONNX graph") from error
    stored = {tensor.name: tensor for tensor in graph.initializer}
    norms = [node for node in graph.node if node.op_type in _NORM_GAINS]
    attentions = [_attributes(node) for node in graph.node if node.op_type == "GroupQueryAttention"]

    def of_each_layer(*names: str) -> list[str]:
        return [f"layers.{layer}.{name}" for layer in range(len(attentions)) for name in names]

    head_norms = ("query_norm", "key_norm") if len(norms) > 2 * len(attentions) + 1 else ()
    norm_names = [*of_each_layer("attention_norm", *head_norms, "mlp_norm"), "norm"]
    sources = {name: node.input[_NORM_GAINS[node.op_type]] for name, node in zip(norm_names, norms, strict=True)}
    sources["embeddings"] = graph.node[0].input[0]
    product = "MatMulIntegerToFloat" if spec["quantization"] == "int8" else "MatMul"
    matrices, matrix = [*of_each_layer(*_MATRICES), "head"], ""
    for node in graph.node:
        if node.op_type == product:
            sources[matrix := matrices.pop(0)] = node.input[1]
            sources |= {f"{matrix}.scales": scales for scales in node.input[3:4]}
        elif node.op_type == "Add":
            sources[f"{matrix}.bias"] = node.input[1]
    found = {
        "version": 2,
        "intermediate_size": stored[sources["layers.0.down"]].dims[0],
        "heads": attentions[0]["num_heads"],
        "norm_epsilon": float(str(np.float32(_attributes(norms[0])["epsilon"]))),  # as the config spelt it
        "rope_scale": 1.0,
        "windows": [window if (window := each["local_window_size"]) > 0 else None for each in attentions],
    }
    # Without this check, a tensor of strings would be mapped as Python objects, and its bytes taken for pointers.
    places = PLACES.validate_python({name: _place(stored[source]) for name, source in sources.items()})
    tensors = {name: _reader(stored[source], places[name], folder) for name, source in sources.items()}
    if product == "MatMul":  # Format 1 always widened these to float32.
        tensors |= {name: partial(_narrowed, tensors[name]) for name in (*of_each_layer(*_MATRICES), "head")}
    return spec | found, tensors


def _narrowed(read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    return narrowest(read())


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _place(tensor: onnx.TensorProto) -> dict[str, Any]:
    offset = {entry.key: entry.value for entry in tensor.external_data}["offset"] if tensor.external_data else 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
    return {"dtype": dtype, "shape": tuple(tensor.dims), "offset": offset}


def _reader(tensor: onnx.TensorProto, place: Place, folder: Path) -> Callable[[], NDArray[Any]]:
    if tensor.external_data:
        return partial(place.read, folder)
    if tensor.data_location != onnx.TensorProto.DEFAULT:
        raise ValueError("a tensor of model.onnx does not say where its weights are")
    return partial(onnx.numpy_helper.to_array, tensor)
