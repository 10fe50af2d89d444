"""Each family beyond the Llamas: against transformers, against itself, and what `check` says of its config."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from specbuild import LocalClient
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import MAX_TENTATIVE, Segment
from support.commands import build_repository, cli, write_recipe
from support.current_models import SMALL, write_small
from support.slotted import Slotted

TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a family's folder, and transformers' logits."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("model")
            made[name] = folder, write_small(folder, name)(input_ids=torch.tensor([TOKENS])).logits[0]
        return made[name]

    return get


def open_engine(tmp_path, folder, quantization="none", slots=3):
    repository = build_repository(tmp_path, {"model": str(folder), "quantization": quantization})
    return Slotted(CpuRunner(repository / "tiny/1/target", 256, slots))


def in_steps(engine, step, slot=0):
    parts = ((start, TOKENS[start : start + step]) for start in range(0, len(TOKENS), step))
    return np.concatenate([engine.forward([Segment(slot, start, part, len(part))])[0] for start, part in parts])


def divergence(expected, found):
    return (expected.softmax(-1) * (expected.log_softmax(-1) - torch.tensor(found).log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize("name", SMALL)
def test_logits_match_transformers(tmp_path, written, name):
    folder, expected = written(name)
    found = in_steps(open_engine(tmp_path, folder), 13)
    most = 0.001 if name == "qwen3.5" else 0.02  # The KV cache is float16, and three of its four layers have none.
    assert np.abs(found - expected.numpy()).max() < most * expected.std()


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.2), ("int4", 0.7)])
@pytest.mark.parametrize("name", ["smollm3", "phi-4-mini", "gemma-3", "gemma-4 e2b", "qwen3.5", "lfm2"])
def test_rounded_logits_are_near_and_the_same_bits_in_any_steps(tmp_path, written, name, quantization, most):
    folder, expected = written(name)
    engine = open_engine(tmp_path, folder, quantization)
    found = in_steps(engine, 1)
    assert 0 < np.std(found - expected.numpy()) < most * expected.std()  # Unrelated logits would give 1.4.
    assert np.array_equal(in_steps(engine, 67, slot=1), found)


@pytest.mark.parametrize("name", ["gemma-4 e2b", "qwen3.5", "lfm2"])
def test_a_rejected_draft_leaves_no_trace(tmp_path, written, name):
    """Slot 1 gets trees with wrong branches, like a target. Slot 2 gets chains that are cut back, like a draft."""
    engine, random = open_engine(tmp_path, written(name)[0]), np.random.default_rng(1)
    alone, at, drafted = in_steps(engine, 1), 0, 0
    while at < 180:
        tokens, parents, path, engine.threads = [TOKENS[at]], [], [], int(random.integers(1, 4))
        for node, is_right in enumerate(random.random(random.integers(12)) < 0.4):
            parents.append((path[-1] if path else -1) if is_right else int(random.integers(-1, node)))
            path += [node] * int(is_right)
            tokens.append(TOKENS[at + len(path)] if is_right else 256)
        right = int(random.integers(1, 5))
        chain = Segment(2, drafted, [*TOKENS[drafted : drafted + right], 257, 258], 2 + right, settled=drafted - 3)
        tree, tried = engine.forward([Segment(1, at, tokens, len(tokens), parents), chain])
        assert np.array_equal(tree[[0, *(1 + node for node in path)]], alone[at : at + 1 + len(path)])
        assert np.array_equal(tried[:right], alone[drafted : drafted + right])
        if path:
            engine.keep(1, at + 1, [at + 1 + node for node in path])
        at, drafted = at + 1 + len(path), min(drafted + right - int(random.integers(2)), 190)


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_another_slot_goes_on_from_a_saved_state_and_from_nowhere_else(tmp_path, written, name):
    engine = open_engine(tmp_path, written(name)[0])
    alone = in_steps(engine, 50, slot=1)
    engine.forward([Segment(0, 0, [*TOKENS[:70], 256, 257], 0, [-1, 0])])
    engine.save_state(0, 8)
    engine.copy_prefix(0, 1, 70)
    engine.forward([Segment(0, 70, TOKENS[:9], 0)])
    with pytest.raises(ValueError, match="does not go on from its recurrent state"):
        engine.forward([Segment(1, 70, TOKENS[70:], 130)])
    engine.load_state(1, 8, 70)
    with pytest.raises(ValueError, match="too many tentative entries"):
        engine.forward([Segment(1, 70, TOKENS[70:], 130, settled=199 - MAX_TENTATIVE)])
    assert np.array_equal(engine.forward([Segment(1, 70, TOKENS[70:], 130)])[0], alone[70:])


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers is [1]"),
        ("smollm3", {"hidden_act": "relu"}, "has hidden_act = relu"),
        ("smollm3", {"rms_norm_eps": "small"}, "rms_norm_eps is 'small'"),
        ("phi-4-mini", {"partial_rotary_factor": 0.5}, "a list of 32 positive numbers"),
        ("gemma-3", {"attn_logit_softcapping": 50.0}, "has attn_logit_softcapping = 50.0"),
        ("gemma-3", {"use_bidirectional_attention": True}, "has use_bidirectional_attention = True"),
        ("gemma-4", {"enable_moe_block": True}, "has experts"),
        ("gemma-4", {"attention_k_eq_v": False}, "where its config means"),
        ("gemma-4", {"use_bidirectional_attention": "all"}, "has use_bidirectional_attention = all"),
        ("gemma-4", {"per_layer_config": {"2": {"sliding_window": 4}}}, "has sliding_window in per_layer_config"),
        ("gemma-4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma-4 e2b", {"hidden_size_per_layer_input": 0}, "tensors that its architecture does not use"),
        ("qwen3.5", {"linear_value_head_dim": 24}, "head_dim = 24"),
        ("qwen3.5", {"linear_conv_kernel_dim": 3}, "conv1d.weight' in the shape [1024, 1, 4]"),
        ("qwen3.5", {"layer_types": ["mamba"] * 4}, "has layer_types = mamba"),
        ("lfm2", {"conv_L_cache": 9}, "a convolution of 9 tokens"),
        ("lfm2", {"block_ff_dim": "wide"}, "block_ff_dim is 'wide'"),
    ],
)
def test_check_names_what_the_engine_would_get_wrong(tmp_path, written, name, changes, said):
    (folder := tmp_path / "model").mkdir()
    for path in written(name)[0].iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    assert said in " ".join(cli("check", write_recipe(tmp_path, folder), status=1).output.split())


def test_where_the_states_of_every_slot_do_not_fit_fewer_requests_run_at_once(tmp_path, written, monkeypatch, caplog):
    state = open_engine(tmp_path, written("qwen3.5")[0]).state_bytes
    monkeypatch.setattr("specserve.runtime.backends.loading.cache_memory", lambda: 39 * state)
    with LocalClient(tmp_path / "repo") as client, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: client.generate("", input_ids=TOKENS, max_tokens=9).token_ids, range(8)))
    assert replies == [replies[0]] * 8
    assert "the recurrent states of only 3 requests at once, and not 8" in caplog.text


def test_longrope_ends_the_context_where_its_frequencies_would_change(tmp_path, written):
    recipe = write_recipe(tmp_path, written("phi-4-mini")[0], limits={"max_seq_len": 4097})
    assert "Set limits.max_seq_len to 4096 or less" in " ".join(cli("check", recipe, status=1).output.split())


@pytest.mark.full
def test_smollm3_matches_transformers_with_its_real_weights(tmp_path):
    """transformers keeps the weights in bfloat16, and widens one layer at a time, so that both models fit in memory."""
    name = "HuggingFaceTB/SmolLM3-3B"
    folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    question = [{"role": "user", "content": "Why is the sky blue? Answer in German, and then in Python."}]
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(question, enable_thinking=False)
    tokens, model = tokens["input_ids"], transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for part in model.model.embed_tokens, model.model.norm:
        part.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
    del model
    (found,) = open_engine(tmp_path, name, slots=1).forward([Segment(0, 0, tokens, len(tokens))])
    assert divergence(expected, found) < 1e-5
    assert np.array_equal(found.argmax(axis=1), expected.argmax(axis=1))
