"""A damaged cpu engine is refused with our own error, or runs. The caller watches the time and the memory.

An input is a list of changes to a real engine, of the current formats or of the one that release 0.1 wrote.
"""

import json
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

from compatibility.release import FIRST, archive_of
from fuzz.draws import Draws
from specbuild.backends.cpu.conversion import Weights, write_engine
from specbuild.backends.cpu.families import read_family
from specbuild.backends.cpu.quantized import write_quantized
from specbuild.backends.cpu.texts import Texts
from specbuild.migrations import GRAPH_FILE
from specbuild.migrations.cpu_engine import convert_engine
from specserve.runtime.api.manifest import RepositoryError
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.backends.cpu.stored import SPEC_FILE, WEIGHTS_FILE
from specserve.runtime.engine.runner import Segment
from support.checkpoints import random_weights

_CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "attention_bias": True,
}
_DELTA_RULE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1}
_BY_PARTS = [
    {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_value_heads": 2}
    | _DELTA_RULE,
    {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    {"model_type": "gemma4_text", "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "global_head_dim": 32}
    | {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 40},
]
_NUMBERS = [*range(-1, 34), *(2**power + step for power in (6, 10, 17, 22, 31, 32, 62) for step in (-1, 0))]
_VALUES = [None, True, "", "2", 0.5, 1e308, float("nan"), float("inf"), 2**64, [], {}, [[]], [1, 1, 1], [2**31 - 1] * 3]
_DTYPES = ["int8", "uint8", "float32", "bfloat16", "float16", "float64", "object"]
_OPERATORS = ["Add", "MatMul", "MatMulIntegerToFloat", "GroupQueryAttention", "SimplifiedLayerNormalization", ""]


def check(data):
    draws = Draws(data)
    whole, expected = draws.pick(originals())
    files = dict(whole)
    changes = [_cut, _change_bytes, _change_spec, _rename, *[_change_graph if GRAPH_FILE in files else _move] * 3]
    made = [draws.pick(changes) for _ in range(draws.pick([1, 1, 2, 4]))]
    for change in sorted(made, key=changes.index, reverse=True):  # A file must still parse to have a field changed.
        change(files, draws)
    logits = logits_of(files)
    if files == whole or (logits is not None and set(made) <= {_cut, _rename}):
        assert np.array_equal(logits, expected), "A lost end or a changed name alters the logits, unnoticed."


def logits_of(files):
    """None if the engine is refused."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "engine")).mkdir()
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
        try:
            if GRAPH_FILE in files:
                convert_engine(folder, folder := folder / "converted")
            runner = CpuRunner(folder, 64, 1)
        except RepositoryError as error:
            runner, message = None, str(error)
        if runner is None:
            assert scratch in message
            assert len(message) < 1000, f"The error has {len(message)} characters: {message[:300]}"
            return None
        tokens = [0, runner.vocab_size - 1] * 18  # They fill more than one page.
        (logits,) = runner.forward([Segment(0, 0, tokens, 2)])
        assert logits.shape == (2, runner.vocab_size)
        return logits


@cache
def originals():
    """Each engine's files, and its logits."""
    with tarfile.open(archive_of(FIRST)) as archive:
        names = SPEC_FILE, WEIGHTS_FILE, GRAPH_FILE
        released = {name: archive.extractfile(f"engines/cpu/target/{name}").read() for name in names}
    released[WEIGHTS_FILE] += b"\1" * 4096  # Its last tensor gets room to grow, as those of a larger engine have.
    engines = [
        (files, logits_of(files))
        for files in (*map(_built, ("int4", "int8", "none")), *map(_built_by_parts, _BY_PARTS), released)
    ]
    assert all(logits is not None and np.isfinite(logits).all() for _, logits in engines)
    return engines


def _built(quantization):
    """It has every tensor that an engine may leave out."""
    tensors = random_weights(_CONFIG, 0, 0)
    for name in [name for name in tensors if ".self_attn." in name]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()
        if "q_proj" in name or "k_proj" in name:
            tensors[name.replace("_proj", "_norm")] = np.linspace(0.5, 2, 16, dtype=np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, checkpoint := Path(scratch, "model.safetensors"))
        family, folder = read_family(_CONFIG, "tiny"), Path(scratch)
        write_engine(family, Weights([checkpoint], "tiny"), folder, "")
        if quantization != "none":
            (folder := folder / quantization).mkdir()
            texts = Texts([[1, 2, 3]] * 2, [[4, 5]], end_ids=[], answer_tokens=4)
            write_quantized(folder.parent, quantization, texts, folder, folder, "")
        return {name: (folder / name).read_bytes() for name in (SPEC_FILE, WEIGHTS_FILE)}


def _built_by_parts(config):
    family, random = read_family(_CONFIG | {"attention_bias": False} | config, "tiny"), np.random.default_rng(0)
    shapes = family.layout.expected_shapes
    with tempfile.TemporaryDirectory() as scratch:
        tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
        save_file(tensors, checkpoint := Path(scratch, "model.safetensors"))
        write_engine(family, Weights([checkpoint], "tiny"), Path(scratch), "")
        return {name: Path(scratch, name).read_bytes() for name in (SPEC_FILE, WEIGHTS_FILE)}


def _cut(files, draws):
    name = draws.pick(sorted(files))
    lost = draws.below(draws.pick([len(files[name]) + 1, 64]))
    files[name] = files[name][: max(0, len(files[name]) - lost)]


def _change_bytes(files, draws):
    name = draws.pick(sorted(files))
    start, new = draws.below(len(files[name]) + 1), draws.bytes(draws.below(5))
    new = draws.pick([new, new, new, b"[" * 5000, bytes(4096), b"\xff" * 4096])
    files[name] = files[name][:start] + new + files[name][start + draws.pick([len(new), len(new), 0, 1]) :]


def _change_spec(files, draws):
    spec = json.loads(files[SPEC_FILE])
    if not (places := list(_places(spec, draws.pick([1, 2, 4])))):
        return
    holder, key = draws.pick(places)
    kind = draws.below(6)
    if kind == 0:
        del holder[key]
    elif kind == 1:  # Much damage is found only if one value has the right type for another's place.
        other, other_key = draws.pick(places)
        holder[key] = json.loads(json.dumps(other[other_key]))
    elif kind == 2 and isinstance(holder[key], list):
        holder[key] *= draws.pick([2, 500])
    else:
        holder[key] = draws.pick(draws.pick([_DTYPES if key == "dtype" else _NUMBERS, _NUMBERS, _VALUES]))
    files[SPEC_FILE] = json.dumps(spec).encode()


def _rename(files, draws):
    spec = json.loads(files[SPEC_FILE])
    holder = spec.get("tensors", spec) if draws.flag() else spec
    key = draws.pick(list(holder))
    holder[key + "?"] = holder.pop(key)
    files[SPEC_FILE] = json.dumps(spec).encode()


def _move(files, draws):
    """The spec stays valid, so that only the kernels' own checks stand between the tensor and their memory."""
    spec = json.loads(files[SPEC_FILE])
    place, kind = draws.pick(list(spec["tensors"].values())), draws.below(4)
    if kind == 0:
        place["dtype"] = draws.pick(_DTYPES[:-1])
    elif kind == 1:
        place["offset"] = draws.below(len(files[WEIGHTS_FILE]))
    else:
        size = place["shape"][axis := draws.below(len(place["shape"]))]
        place["shape"][axis] = draws.pick([1, size // 2, size - 1, size + 1, size * 2])
    files[SPEC_FILE] = json.dumps(spec).encode()


def _places(holder, depth):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if depth > 1 and isinstance(holder[key], (dict, list)):
            yield from _places(holder[key], depth - 1)


def _change_graph(files, draws):
    model = onnx.load_from_string(files[GRAPH_FILE])
    tensor = draws.pick([each for each in model.graph.initializer if each.dims])
    node = draws.pick([node for node in model.graph.node if node.op_type in _OPERATORS or "Norm" in node.op_type])
    kind = draws.below(8)
    if kind == 0:
        tensor.data_type = draws.below(draws.pick([12, 32]))
    elif kind == 1:
        tensor.dims[:] = draws.several(3, lambda: draws.pick([*_NUMBERS, *tensor.dims]))
    elif kind == 2 and tensor.external_data:
        draws.pick(tensor.external_data).value = str(draws.pick(_NUMBERS))
    elif kind in (2, 3):
        tensor.ClearField(draws.pick(["raw_data", "external_data", "data_location", "name"]))
    elif kind == 4:
        node.op_type = draws.pick(_OPERATORS)
    elif kind == 5:
        node.input[draws.below(len(node.input))] = tensor.name
    elif kind == 6 and node.attribute:
        attribute = draws.pick(node.attribute)
        attribute.i, attribute.type = draws.pick(_NUMBERS), draws.pick([attribute.type, draws.below(15)])
    else:
        model.graph.node.remove(node)
    files[GRAPH_FILE] = model.SerializeToString()
