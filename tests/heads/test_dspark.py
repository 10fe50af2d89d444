"""How `check` reads DSpark heads. The keys are those of published heads, and of the code that trains them."""

import re

import numpy as np
import pytest

from heads import layouts
from heads.loading import RANDOM, TARGET, TARGET_LAYERS, changed, check, plan_for
from specserve.runtime.api.manifest import Manifest
from support.commands import build_repository

DFLASH = RANDOM["dflash-plain"]
BLOCK = layouts.read_config(DFLASH)["block_size"]
SIZES = {"hidden_size": 32, "vocab_size": 264, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}


def dspark(tmp_path, layout="deepspec", **keys):
    return layouts.dspark(DFLASH, tmp_path / "head", layout, TARGET_LAYERS, **keys)


@pytest.mark.parametrize(
    ("layout", "keys", "drafted"),
    [
        ("deepspec", {}, BLOCK),
        ("specforge", {}, BLOCK),
        ("deepspec", {"dspark_bonus_anchor": True}, BLOCK - 1),
        ("speculators", {"sample_from_anchor": True}, BLOCK),
        ("speculators", {"sample_from_anchor": None}, BLOCK - 1),
    ],
)
def test_each_layout_gives_the_same_head_and_its_own_length_of_block(tmp_path, layout, keys, drafted):
    plan = plan_for(head := dspark(tmp_path, layout, **keys), "vllm")
    shape = plan.head.shape
    assert (shape.method, shape.taps, shape.markov_rank, shape.confidence_inputs) == ("dspark", [2, 4, 6], 8, 40)
    assert plan.head.block_tokens == plan.recipe.speculation.max_draft_tokens == drafted
    assert "DSpark head" in check(tmp_path, head, 0, backend="vllm")


def test_a_head_without_the_markov_part_is_a_dflash_head_that_drafts_from_its_anchor(tmp_path):
    shape = plan_for(head := dspark(tmp_path, rank=0)).head.shape
    assert (shape.method, shape.block_tokens) == ("dflash", BLOCK)
    check(tmp_path, head, 0)


def test_the_variants_of_lfm2_and_nemotron_are_read(tmp_path):
    assert plan_for(dspark(tmp_path, "specforge", rope_is_neox_style=False)).head.shape.interleaved_rope
    section = {"attention_sink_bias": True, "causal": True, "swa_window_size": 16, "use_swa": True}
    keys = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 16, "dflash_query_causal": True}
    head = dspark(tmp_path, dflash_config=section | {"sample_from_anchor": False}, **keys)
    shape = plan_for(head).head.shape
    assert (shape.windows, shape.block_tokens, shape.sliding_window_non_causal) == ([16, 16], BLOCK - 1, False)
    assert "lacks the tensor layers.0.self_attn.attention_sink_bias" in check(tmp_path, head, backend="vllm")


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"markov_head_type": "rnn"}, 2, "'markov_head_type' = 'rnn'"),
        ({"markov_rank": "8"}, 2, "markov_rank is '8'"),
        ({"markov_rank": 16}, 1, r"markov_w1.weight in the shape \[264, 8\], where its config means \[264, 16\]"),
        ({"enable_confidence_head": False}, 1, "the tensor 'confidence_head.proj.bias'"),
        ({"target_layer_ids": [1, 3, 9]}, 1, r"layers \[2, 4, 10\], counted from 0"),
        ({"num_target_layers": 36}, 1, "a target of 36 layers"),
        ({"block_size": 1}, 2, "block_size is 1"),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 16}}, 2, "'use_swa' = True"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, keys, status, words):
    assert re.search(words, check(tmp_path, dspark(tmp_path, **keys), status, backend="vllm"))


@pytest.mark.parametrize("backend", ["cpu", "torch", "tensorrt"])
def test_a_backend_without_dspark_points_to_one_that_has_it(tmp_path, backend):
    said = check(tmp_path, dspark(tmp_path), backend=backend)
    assert re.search(f"DSpark head .* the {backend} backend does not run. .*`backend: vllm`", said)


def test_the_manifest_keeps_what_dspark_adds(tmp_path):
    head = dspark(tmp_path, is_causal=True)
    entry = Manifest.read(build_repository(tmp_path, TARGET, head, backend="vllm")).head
    assert entry.shape == plan_for(head).head.shape
    assert (entry.method, entry.shape.causal_block) == ("dspark", True)


def family_head(folder, architecture, **keys):
    config = {"architectures": [architecture], "target_layer_ids": [1, 3], "block_size": 5, "markov_rank": 8} | SIZES
    return layouts.write_head(folder, config | keys, {"norm.weight": np.ones(32, np.float32)})


@pytest.mark.parametrize(
    ("architecture", "keys", "cached"),
    [
        ("K3DSparkModel", {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "num_target_layers": 2}, (1, 32)),
        ("CohereDSparkModel", {"markov_head_type": "rnn", "num_key_value_heads": 1}, (1, 32)),
        ("MuseSparkDSparkModel", {}, (2, 32)),
        (
            "DSparkMiniMaxDraftModel",
            {"block_size": None, "text_config": {"dspark_block_size": 5, "dspark_target_layer_ids": [1, 3]}},
            (2, 32),
        ),
    ],
)
def test_a_head_of_a_familys_own_layers_is_checked_against_its_target(tmp_path, architecture, keys, cached):
    plan = plan_for(head := family_head(tmp_path / "head", architecture, **keys), "vllm").head
    assert (plan.method, plan.shape, plan.block_tokens, plan.family.taps) == ("dspark", None, 5, [2, 4])
    assert (plan.family.kv_heads, plan.family.kv_width) == cached
    wider = changed(head, tmp_path / "wider", hidden_size=64)
    assert "reads hidden states of width 64" in check(tmp_path, wider, backend="vllm")


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"attention_k_eq_v": True}, 1, "lacks the tensor layers.0.self_attn.q_proj.weight"),
        ({}, 2, "without attention_k_eq_v"),
        ({"markov_head_type": "gated"}, 2, "markov_head_type = 'gated'"),
        ({"quantization_config": {"quant_method": "fp8"}}, 2, "is quantized"),
    ],
)
def test_a_gemma_head_must_be_what_its_loader_assumes(tmp_path, keys, status, words):
    layers = {"intermediate_size": 32, "layer_types": ["full_attention"] * 2}
    head = family_head(tmp_path / "head", "Gemma4DSparkModel", **layers | keys)
    assert words in check(tmp_path, head, status, backend="vllm")
