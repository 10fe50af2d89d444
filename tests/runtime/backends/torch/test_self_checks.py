"""The fast runner proves itself as it loads. Each fault here is planted in the kernels or under them."""

import weakref
from dataclasses import replace

import pytest
import torch

from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends.torch import device, sampler
from specserve.runtime.backends.torch.checkpoint import ModelError
from specserve.runtime.backends.torch.fast import attention, decoder, products
from specserve.runtime.backends.torch.fast.runner import FastRunner
from specserve.runtime.backends.torch.loading import load_runner
from specserve.runtime.backends.torch.runner import TorchRunner
from specserve.runtime.engine.runner import Segment
from support.decoders import ON_GPU, VOCAB, exact_logits, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda")]

MODEL, PROMPT = tiny_model(), [5, 6, 7]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    MODEL.save_pretrained(folder := tmp_path_factory.mktemp("model"))

    def load(quantization="none", **settings):
        usual = {"dtype": "auto", "device": "auto", "gpus": None, "compile": False, "trust_remote_code": False}
        entry = EngineEntry("tiny", None, ".", quantization, VOCAB, 1024 if ON_GPU else 6, settings=usual | settings)
        runner = load_runner(folder, entry, 2)
        assert runner.run([Segment(0, 0, PROMPT, 1)])[0].rows[0].token == exact_logits(MODEL, PROMPT)[-1].argmax()
        return runner

    return load


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def narrow_window(monkeypatch):
    monkeypatch.setattr(decoder, "NO_WINDOW", 3)


def one_wrong_tile(monkeypatch):
    def multiply(rows, count, matrix, out, gated=False, add=False):
        products.multiply(rows, count, matrix, out, gated=gated, add=add and len(rows) != 4)

    monkeypatch.setattr(decoder, "multiply", multiply)


def wrong_noise(monkeypatch):
    real = sampler.Sampler._write_settings
    monkeypatch.setattr(sampler.Sampler, "_write_settings", lambda self, each: real(self, replace(each, seed=1)))


def empty_graphs(monkeypatch):
    monkeypatch.setattr(device.CudaDevice, "record", lambda self, launch: lambda: None)


def no_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", raising(RuntimeError("operation not permitted when stream is capturing")))


def no_compiler(monkeypatch):
    monkeypatch.setattr(attention.Attention, "__call__", raising(RuntimeError("Failed to find C compiler.")))


def no_memory(monkeypatch):
    monkeypatch.setattr(decoder, "Attention", raising(torch.OutOfMemoryError("CUDA out of memory.")))


def test_a_sound_runner_is_used_with_a_graph_for_each_bucket(load, cuda, caplog, monkeypatch):
    made, make = [], decoder.Decoder.__init__

    def alone(self, *arguments):
        assert not any(earlier() for earlier in made), "The check's own runner is still on the GPU."
        made.append(weakref.ref(self))
        make(self, *arguments)

    monkeypatch.setattr(decoder.Decoder, "__init__", alone)
    runner = load(quantization="int8")
    assert isinstance(runner, FastRunner)
    assert not caplog.records
    assert runner.decoder._layers[0].down.weight.dtype == torch.int8
    if cuda:  # Whether a GPU is exact is for the check to find.
        assert runner.exact
        assert cuda.calls["capture"] == len(runner.buckets) == 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (narrow_window, "its logits differ from transformers' by"),
        (one_wrong_tile, "its logits differ from transformers' by"),
        (wrong_noise, "its sampler gives"),
        (empty_graphs, "its CUDA graph for 1 rows gives other results"),
        (no_capture, "it failed with RuntimeError: operation not permitted"),
        (no_compiler, "it failed with RuntimeError: Failed to find C compiler"),
        (no_memory, "it failed with OutOfMemoryError"),
    ],
)
def test_after_any_failure_the_server_says_why_and_uses_transformers(load, monkeypatch, caplog, fault, reason):
    fault(monkeypatch)
    assert isinstance(load(), TorchRunner)
    assert f"The fast runner cannot serve tiny, because {reason}" in caplog.records[0].message


def test_bits_that_depend_on_the_shape_of_a_pass_only_make_it_inexact(load, monkeypatch, caplog):
    def multiply(rows, count, matrix, out, **options):
        products.multiply(rows, count, matrix, out, **options)
        if len(rows) == 2 and options.get("add"):  # In one bucket, the state gets a further tiny term.
            products.multiply(rows, count, slight[matrix.weight.shape], out, add=True)

    shapes = (64, 64), (64, 72)
    place = "cuda" if ON_GPU else "cpu"
    slight = {shape: products.Matrix(1e-4 * torch.eye(*shape, dtype=torch.float16, device=place)) for shape in shapes}
    monkeypatch.setattr(decoder, "multiply", multiply)
    runner = load()
    assert (type(runner), runner.exact, caplog.records) == (FastRunner, False, [])


def test_the_recipe_can_force_either_runner(load, monkeypatch, caplog):
    no_compiler(monkeypatch)
    assert isinstance(load(runner="transformers"), TorchRunner)
    assert isinstance(load(dtype="float32"), TorchRunner)
    assert not caplog.records
    with pytest.raises(ModelError, match=r"Failed to find C compiler\. Remove `runner: fast`"):
        load(runner="fast")
    with pytest.raises(ModelError, match="its dtype is float32"):
        load(runner="fast", dtype="float32")


def test_an_error_that_leaves_cuda_unusable_is_given_with_the_way_out(load, monkeypatch):
    fail = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    monkeypatch.setattr(attention.Attention, "__call__", fail)
    monkeypatch.setattr(torch.cuda, "empty_cache", fail)
    with pytest.raises(ModelError, match=r"illegal memory access.*set `runner: transformers`"):
        load()


def test_int8_is_not_dropped_in_silence_and_the_plans_budget_still_holds(load, monkeypatch, caplog):
    no_compiler(monkeypatch)
    runner = load(quantization="int8", kv_tokens=1024 if ON_GPU else 11)
    assert "It has no int8" in caplog.records[0].message
    assert (runner.slots, runner.pages) == (1, -(-runner.max_seq_len // runner.page_size))


def test_the_transformers_runner_samples_on_the_host_if_the_devices_sampler_is_wrong(load, monkeypatch, caplog):
    wrong_noise(monkeypatch)
    runner = load(runner="transformers")
    if not ON_GPU:
        runner.sample_on_device()
    assert runner._sampler is None
    assert "is sampled on the host, which is slower. On the GPU, its sampler gives" in caplog.text
