"""The cpu engine against transformers, and against itself in every arrangement of a pass."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.checkpoints import write_checkpoint, write_tokenizer
from support.commands import build_repository
from support.families import YARN
from support.slotted import Slotted

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
CASES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama 3 rope": ("Llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 32}}),
    "llama linear rope, biases": (
        "Llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral window": ("Mistral", {"sliding_window": 7}),
    "qwen2": ("Qwen2", {}),
    "qwen2 window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3 head 128, yarn": ("Qwen3", {"head_dim": 128, "rope_parameters": YARN, "max_position_embeddings": 2048}),
    "qwen2 yarn with every parameter": (
        "Qwen2",
        {"rope_parameters": {**YARN, "beta_fast": 4, "beta_slow": 0.5, "mscale": 1.5, "mscale_all_dim": 0.7}},
    ),
    "llama head 80, odd sizes": ("Llama", {"head_dim": 80, "hidden_size": 78, "intermediate_size": 101}),
}
TOKENS = np.random.default_rng(0).integers(0, 256, 1400).tolist()


def reference_model(folder, case, dtype=torch.float32, **saving):
    family, options = copy.deepcopy(CASES[case])
    shape = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=264, num_hidden_layers=2, **shape | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # the usual zeros and ones would hide a dropped tensor
        parameter.data = (0.1 * torch.randn_like(parameter) + ("norm" in name)).to(dtype)
    model.save_pretrained(write_tokenizer(folder), **saving)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def open_engine(tmp_path, folder, quantization, slots=1):
    repository = build_repository(tmp_path, {"model": str(folder), "quantization": quantization})
    return Slotted(CpuRunner(repository / "tiny/1/target", len(TOKENS), slots))


def logits_in_steps(engine, tokens, step):
    parts = ((start, tokens[start : start + step]) for start in range(0, len(tokens), step))
    return np.concatenate([engine.forward([Segment(0, start, part, len(part))])[0] for start, part in parts])


def assert_matches(tmp_path, model):
    expected = model(torch.tensor([TOKENS[:100]])).logits[0].detach()
    exact = logits_in_steps(open_engine(tmp_path, tmp_path / "model", "none"), TOKENS[:100], 13)
    np.testing.assert_allclose(exact, expected, atol=5e-3)  # The KV cache is float16.
    for quantization, most in {"int8": 0.01, "int4": 0.1}.items():
        engine = open_engine(tmp_path, tmp_path / "model", quantization)
        rounded = torch.tensor(logits_in_steps(engine, TOKENS[:100], 13))
        divergence = (expected.softmax(-1) * (expected.log_softmax(-1) - rounded.log_softmax(-1))).sum(-1).mean()
        assert 0 < divergence < most


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case):
    assert_matches(tmp_path, reference_model(tmp_path / "model", case))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints_match_too(tmp_path, dtype):
    model = reference_model(tmp_path / "model", "qwen3", dtype, max_shard_size="100KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    assert_matches(tmp_path, model)
    open_engine(tmp_path, tmp_path / "model", "none")
    stored = json.loads((tmp_path / "repo/tiny/1/target/engine.json").read_text())["tensors"]
    assert f"torch.{stored['head']['dtype']}" == str(dtype)


def test_rope_settings_as_transformers_4_wrote_them_match_too(tmp_path):
    model = reference_model(tmp_path / "model", "llama 3 rope")
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
@pytest.mark.parametrize("case", ["head 64", "head 128", "mistral window", "qwen3"])
def test_a_tokens_logits_are_the_same_bits_however_it_is_reached(tmp_path, case, quantization):
    if case in CASES:
        reference_model(tmp_path / "model", case)
    else:
        write_checkpoint(tmp_path / "model", hidden_size=4 * int(case.split()[1]))
    engine = open_engine(tmp_path, tmp_path / "model", quantization, slots=5)
    engine.threads = 1
    alone = logits_in_steps(engine, TOKENS, 1)
    for step, engine.threads in zip((2, 3, 9, 33, 65, 129, 257), (1, 1, 2, 7, 4, 3, 1), strict=True):
        assert np.array_equal(logits_in_steps(engine, TOKENS, step), alone), step
    assert np.array_equal(engine.forward([Segment(3, 0, TOKENS[:600], 300)])[0], alone[300:600])

    # A new prompt that is wider than all that the sequence beside it holds.
    engine.copy_prefix(0, 1, 4)
    wide, narrow = engine.forward([Segment(2, 0, TOKENS[:10], 10), Segment(1, 4, TOKENS[4:5], 1)])
    assert np.array_equal(wide, alone[:10])
    assert np.array_equal(narrow, alone[4:5])

    # A prefill chunk in the same pass as a decode row and a verification.
    for slot, place in ((1, 128), (2, 700), (4, 31)):
        engine.copy_prefix(0, slot, place)
    mixed = [
        Segment(2, 700, TOKENS[700:701], 1),
        Segment(4, 31, TOKENS[31:36], 5),
        Segment(1, 128, TOKENS[128:192], 64),
    ]
    for segment, logits in zip(mixed, engine.forward(mixed), strict=True):
        assert np.array_equal(logits, alone[segment.start : segment.end])

    # Sequences whose slots have less room left than the widest segment of the pass takes.
    end = len(TOKENS)
    spans = {2: (end - 1, end), 1: (128, 192), 3: (end - 9, end - 4), 4: (end - 63, end - 62)}
    for slot, (place, _) in spans.items():
        engine.copy_prefix(0, slot, place)
    ending = [Segment(slot, place, TOKENS[place:stop], stop - place) for slot, (place, stop) in spans.items()]
    for segment, logits in zip(ending, engine.forward(ending), strict=True):
        assert np.array_equal(logits, alone[segment.start : segment.end])

    # Three sequences at different places in one pass, with idle slots between them.
    random, places = np.random.default_rng(1), {1: 0, 3: 500, 4: 1000}
    for slot, place in places.items():
        engine.copy_prefix(0, slot, place)
    for _ in range(40):
        sizes = dict(zip(places, random.integers(1, 10, 3).tolist(), strict=True))
        batch = [Segment(s, places[s], TOKENS[places[s] : places[s] + n], n) for s, n in sizes.items()]
        for segment, logits in zip(batch, engine.forward(batch), strict=True):
            assert np.array_equal(logits, alone[segment.start : segment.start + len(logits)])
            places[segment.slot] += int(random.integers(1, len(logits) + 1))  # the rest is rolled back


def test_a_tree_has_the_bits_of_plain_decoding_at_the_end_of_a_long_context(tmp_path, tiny_target):
    longest, random = 8192, np.random.default_rng(2)
    repository = build_repository(tmp_path, tiny_target, limits={"max_seq_len": longest})
    engine, tokens = (
        Slotted(CpuRunner(repository / "tiny/1/target", longest, 2)),
        random.integers(0, 256, longest).tolist(),
    )
    start = longest - 4
    engine.forward([Segment(0, 0, tokens[:start], 0)])
    engine.copy_prefix(0, 1, start)
    alone = np.concatenate(
        [engine.forward([Segment(0, at, tokens[at : at + 1], 1)])[0] for at in range(start, longest)]
    )

    # Forty wrong siblings come first, so the right path lies beyond the longest context and across a page's end.
    parents, path = [-1] * 41 + [40, 41], [start + 40, start + 41, start + 42]
    (tree,) = engine.forward([Segment(1, start, [256] * 40 + tokens[start:-1], 43, parents)])
    assert np.array_equal(tree[40:], alone[:3])
    engine.keep(1, start, path)
    assert np.array_equal(engine.forward([Segment(1, longest - 1, tokens[-1:], 1)])[0], alone[3:])
    with pytest.raises(ValueError, match="beyond the longest context"):
        engine.forward([Segment(1, longest, [0], 1)])


def test_sequences_read_the_same_pages_of_a_prefix_beside_a_copy_of_its_last(tiny_repository):
    engine = CpuRunner(tiny_repository / "tiny/1/target", 256, 3)
    (alone,) = engine.forward([Segment(0, 0, TOKENS[:101], 101)])
    engine.copy_pages([2, 2], [9, 7])
    other, same, first = (
        Segment(1, 70, TOKENS[500:510], 1),
        Segment(2, 70, TOKENS[70:75], 5),
        Segment(0, 100, TOKENS[100:101], 1),
    )
    other.pages, same.pages = [0, 1, 9], [0, 1, 7]
    assert np.array_equal(np.concatenate(engine.forward([other, same, first])[1:]), alone[[*range(70, 75), 100]])
