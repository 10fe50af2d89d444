"""The fuzzer's targets on seeded inputs, and examples of faults. Those of answers are in test_parsing.py."""

import json
import tracemalloc

import onnx
import pytest

from fuzz import engine_file, reasoning, tool_calls, wire
from fuzz.draws import random_inputs
from fuzz.engine_file import GRAPH_FILE, logits_of
from specserve.runtime.api.errors import read_error
from specserve.runtime.backends.cpu.library import load_library
from specserve.runtime.backends.cpu.stored import SPEC_FILE


@pytest.fixture(scope="module")
def engines(tiny_repository):
    load_library(tiny_repository / "tiny/1/kernels")  # It spares the target from compiling them.
    return [files for files, _ in engine_file.originals()]


@pytest.mark.parametrize(("target", "count"), [(tool_calls, 1000), (reasoning, 600), (wire, 3000)])
def test_a_parser_keeps_its_properties(target, count):
    for data in random_inputs(count):
        target.check(data)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # Damaged weights may be any numbers.
@pytest.mark.usefixtures("engines")
def test_a_damaged_engine_is_refused_or_runs_in_little_memory():
    tracemalloc.start()
    try:
        for data in random_inputs(300):
            engine_file.check(data)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20  # The largest engine has 0.7 MiB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"heads": ', b'"heads": ' + b"[" * 5000),
        (b"heads", b"\xff"),
        (b"layers.0.qkv.bias", b"layers.0.qkv.bia"),
        (b'"rope_scale": 1.0', b'"rope_scale": NaN'),
        (b'"inv_freq": [1.0', b'"inv_freq": [1e308'),
    ],
    ids=["nesting", "not UTF-8", "an optional tensor's name", "scale", "frequency"],
)
def test_a_damaged_spec_is_refused_in_a_short_message(engines, old, new):
    assert old in engines[0][SPEC_FILE]
    assert logits_of(engines[0] | {SPEC_FILE: engines[0][SPEC_FILE].replace(old, new)}) is None


def test_the_bytes_of_an_onnx_tensor_of_strings_are_not_taken_for_pointers(engines):
    model = onnx.load_from_string(engines[-1][GRAPH_FILE])
    vocab_size = json.loads(engines[-1][SPEC_FILE])["vocab_size"]
    (scales,) = (tensor for tensor in model.graph.initializer if tensor.dims == [vocab_size])
    scales.data_type = onnx.TensorProto.STRING
    assert logits_of(engines[-1] | {GRAPH_FILE: model.SerializeToString()}) is None


@pytest.mark.parametrize("param", ["\\x", "\n", "\\u12"])
def test_an_ending_that_only_looks_like_the_fields_of_a_refusal_stays_in_its_message(param):
    message = f'No. {{"reason": "other", "param": "{param}"}}'
    assert str(read_error(f"INVALID_REQUEST: {message}")) == message


def test_a_top_p_too_small_for_32_bits_still_cuts():
    assert wire.received("", {"top_p": 1e-50}).nucleus < 1e-30
