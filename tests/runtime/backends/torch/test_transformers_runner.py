"""The transformers runner's passes, against the model's own with no cache. On a GPU if there is one."""

import numpy as np
import pytest
import torch
import transformers

from specserve.runtime.api.options import Options
from specserve.runtime.backends.torch.cache import PAGE, KvStore, Placement
from specserve.runtime.backends.torch.checkpoint import WeightsFirstLinear
from specserve.runtime.engine.runner import Segment
from specserve.runtime.engine.sampling import HostRunner
from support import transformers_models
from support.checkpoints import write_checkpoint
from support.slotted import Slotted
from support.transformers_models import KINDS, LLAMA_LIKE, write_model

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 264, 100).tolist()


def load(folder, **settings):
    return Slotted(transformers_models.load(folder, **settings))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_gives_transformers_logits_without_copying_the_cache(tmp_path, kind):
    expected = write_model(tmp_path, kind, **KINDS[kind])(torch.tensor([TOKENS])).logits[0].detach().numpy()
    runner = load(tmp_path, slots=12)
    assert runner.batches == (kind != "bloom")
    if kind == "gpt2" and transformers.__version__ < "5":
        pytest.skip("It does not yet use the attention interface.")
    for slot, length in ((1, 90), (3, 40), (11, 40)):
        runner.run([Segment(slot, 0, TOKENS[:length], 0)])
    # The first batch has an idle slot in it, the second needs no mask, and the third is too sparse to read in place.
    batches = [(3, 40, 4), (1, 90, 1)], [(3, 40, 1), (1, 40, 1)], [(11, 40, 2), (1, 30, 3)]
    for batch, is_copied in zip(batches, (False, False, runner.batches), strict=True):
        segments = [Segment(slot, start, TOKENS[start : start + count], count) for slot, start, count in batch]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            found = runner.forward(segments)
        for segment, logits in zip(segments, found, strict=True):
            assert logits == pytest.approx(expected[segment.start : segment.end], abs=2e-3)
        read = [event.input_shapes[0] for event in profile.events() if event.name in ("aten::index", "aten::clone")]
        head_size = next(iter(runner._store.buffers.values())).shape[-1]
        assert any(len(shape) > 3 and shape[-1] == head_size and max(shape) > 30 for shape in read) == is_copied


@pytest.mark.parametrize(("allowed", "expected"), [(3, 3), (16, 8)])
def test_it_uses_no_more_threads_than_the_cpu_quota_allows(tmp_path, monkeypatch, allowed, expected):
    write_model(tmp_path, "phi3", **KINDS["phi3"])
    threads = [8]
    monkeypatch.delenv("SPECSERVE_THREADS", raising=False)
    monkeypatch.setattr("specserve.runtime.backends.torch.checkpoint.thread_count", lambda: allowed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    load(tmp_path)
    assert threads[-1] == expected


@pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="This release lacks Gemma 4.")
def test_a_model_that_drops_early_queries_verifies_a_draft_together_with_its_prompt(tmp_path):
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    sizes = {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8}
    model = write_model(tmp_path, "gemma4_text", **LLAMA_LIKE, **layers, **sizes, sliding_window=32)
    expected, runner = model(torch.tensor([TOKENS[:20]])).logits[0, -5:].detach().numpy(), load(tmp_path)
    assert runner.reads_in_place
    assert runner.forward([Segment(0, 0, TOKENS[:20], 5)])[0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("first_rows", [0, 1])
def test_what_a_failed_request_left_in_a_row_does_not_reach_the_next(tmp_path, first_rows):
    expected = write_model(tmp_path, "phi3", **KINDS["phi3"])(torch.tensor([TOKENS[:6]])).logits[0, 5].log_softmax(-1)
    runner = load(tmp_path)
    runner.run([Segment(slot, 0, TOKENS[:40], 0) for slot in range(3)])
    for buffer in runner._store.buffers.values():
        buffer[1:, :, 5:40] = torch.nan
    runner.run([Segment(0, 40, [1], 1), Segment(2, 0, TOKENS[:5], first_rows)])
    outputs = runner.run([Segment(0, 41, [1], 1), *(Segment(slot, 5, TOKENS[5:6], 1, logprobs=0) for slot in (1, 2))])
    best = (int(expected.argmax()), pytest.approx(expected.max().item(), abs=2e-3))
    assert [output.rows[0].logprobs for output in outputs[1:]] == [[best]] * 2


def test_it_samples_on_the_device_what_the_host_would(tmp_path, monkeypatch):
    write_model(tmp_path, "gpt2")
    runner, options = load(tmp_path), Options(temperature=1.5, top_p=0.9, repetition_penalty=1.5)
    if not runner.on_gpu:
        runner.sample_on_device()
    segments = [Segment(2, 0, TOKENS[:5], 3, options=options, seed=3), Segment(0, 0, [1, 2], 0), Segment(1, 0, [4], 1)]
    expected = HostRunner.run(runner.runner, runner.paged(segments))
    monkeypatch.setattr(runner.runner, "_to_numpy", lambda logits: pytest.fail("Logits went to the host."))
    ours, hosts = (
        [[row.token for row in each.rows] for each in outputs] for outputs in (runner.run(segments), expected)
    )
    assert ours == hosts
    assert list(map(len, ours)) == [3, 0, 1]


def test_a_mixed_pass_returns_transformers_tokens_and_keeps_the_hidden_states_of_its_taps(tmp_path):
    model, tokens = write_model(tmp_path, "mistral", **KINDS["mistral"]), list(range(40))
    expected, runner = model(torch.tensor([tokens]), output_hidden_states=True), load(tmp_path, taps=[0, 1, 2])
    runner.run([Segment(0, 0, tokens[:30], 0), Segment(2, 0, tokens[:5], 0)])
    decode, prefill, tapped = runner.run(
        [
            Segment(0, 30, tokens[30:31], 1),
            Segment(1, 0, tokens, 1),
            Segment(2, 5, tokens[5:9], 2),
        ]
    )
    chosen = [row.token for output in (decode, prefill, tapped) for row in output.rows]
    assert chosen == expected.logits[0, [30, 39, 7, 8]].argmax(-1).tolist()
    runner.copy_prefix(0, 1, 31)
    states = runner.hidden_states([(1, 29, 31), (2, 0, 9)]).cpu()
    states[:, 2] = model.model.norm(states[:, 2])  # transformers gives the last state only after its norm.
    wanted = torch.stack(expected.hidden_states, dim=2)[0, [29, 30, *range(9)]]
    torch.testing.assert_close(states, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gemma2", "gpt_oss"])
def test_taps_are_found_in_models_of_other_builds(tmp_path, kind):
    model, runner = write_model(tmp_path, kind, **KINDS[kind]), load(tmp_path, taps=[0, 1, 2])
    runner.run([Segment(1, 0, TOKENS[:9], 1)])
    expected = torch.stack(model(torch.tensor([TOKENS[:9]]), output_hidden_states=True).hidden_states[:2], dim=2)[0]
    torch.testing.assert_close(runner.hidden_states([(1, 0, 9)])[:, :2].cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.full
def test_compiled_passes_give_the_same_logits_and_no_request_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.simdlen", 1)  # Vector code takes much longer to compile.
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    eager, compiled = load(folder, taps=[0, 1]), load(folder, taps=[0, 1], compile=True)
    passes = [
        [Segment(0, 0, list(range(70)), 1)],
        [Segment(1, 0, [5], 1)],
        [Segment(0, 70, [1, 2, 3, 4], 4), Segment(1, 1, [6], 1), Segment(2, 0, [7, 8], 1)],
        [Segment(0, 72, [9], 1), Segment(2, 2, [9], 1)],
        [Segment(1, 2, list(range(9)), 9)],
    ]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs
    assert compiled.reads_in_place
    for bucketing in (False, True):  # a GPU's few shapes, wherever this runs
        compiled.bucketing = bucketing
        for segments in passes:
            for ours, theirs in zip(compiled.forward(segments), eager.forward(segments), strict=True):
                assert ours == pytest.approx(theirs, abs=1e-3)
            spans = [(segment.slot, 0, segment.end) for segment in segments]
            torch.testing.assert_close(compiled.hidden_states(spans), eager.hidden_states(spans), atol=1e-3, rtol=0)
    if torch.__version__ >= "2.13":  # 2.6 ties its graphs to more of the shape
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("bias", [False, True])
def test_either_order_of_a_linear_layer_gives_the_same_numbers(bias):
    layer = torch.nn.Linear(8, 5, bias)
    for x in (torch.randn(1, 1, 8), torch.randn(3, 4, 8), torch.randn(8, 2).T, torch.randn(0, 8)):
        torch.testing.assert_close(WeightsFirstLinear.forward(layer, x), layer(x))


@pytest.mark.parametrize("seed", range(3))
def test_a_page_keeps_its_contents_wherever_other_sequences_push_it(seed):
    random, (slots, width), known = np.random.default_rng(seed), (3, 40), {}
    store, key = KvStore(slots, width), (0, 0)
    for step in range(1, 80):
        slot, pages = (
            random.integers(slots),
            random.permutation(slots * width)[: random.integers(2, width + 1)].tolist(),
        )
        store.arrange(slot, pages)
        written = torch.full((1, 2, PAGE, 32), float(step))
        row = store.write(key, written, Placement((len(pages) - 1) * PAGE, slot))[slot]
        known[pages[-1]] = step
        assert all(row[:, n * PAGE].unique() == known[page] for n, page in enumerate(pages) if page in known)
        if (copy := int(random.integers(slots * width))) != pages[-1]:
            store.copy_pages(pages[-1:], [copy])
            known[copy] = step
        found = store.read(key, list(known), 0, len(known) * PAGE).reshape(len(known), -1)
        assert found.amin(1).tolist() == found.amax(1).tolist() == list(known.values())
