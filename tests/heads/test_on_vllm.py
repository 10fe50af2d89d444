"""What `check` and `build` do with heads on the vllm backend. tests/vllm runs them."""

import json
import re

import pytest

from heads import layouts
from heads.loading import FIXTURES, RANDOM, TARGET, TARGET_LAYERS, changed, check
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.vllm.arguments import engine_arguments
from support.commands import build_repository, cli, write_recipe

EAGLE, DFLASH, GEMMA = RANDOM["eagle3-plain"], RANDOM["dflash-plain"], FIXTURES / "gemma"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 64}


def refusal(tmp_path, head, target=TARGET, status=1, **keys):
    return check(tmp_path, head, status, target, backend="vllm", **keys)


def rewritten(head, folder, rename):
    tensors = {new: tensor for name, tensor in layouts.read_tensors(head).items() if (new := rename(name))}
    return layouts.write_head(folder, layouts.read_config(head), tensors)


def test_what_vllm_would_compute_wrongly_is_refused_by_name(tmp_path):
    assert re.search("hidden_act = gelu_pytorch_tanh.*`backend: torch`", refusal(tmp_path, RANDOM["dflash-yarn-gelu"]))
    borrowing = rewritten(EAGLE, tmp_path / "borrowing", lambda name: name != "lm_head.weight" and name)
    assert re.search("a trimmed vocabulary without an lm_head.*`backend: torch`", refusal(tmp_path, borrowing))
    biased = changed(RANDOM["eagle3-norm-before-fc"], tmp_path / "biased", {"attention_bias": True})
    assert "biases in layers that have q_norm" in refusal(tmp_path, biased)


def test_a_head_with_yarn_must_reach_as_far_as_the_target(tmp_path):
    head = changed(DFLASH, tmp_path / "head", {"rope_parameters": YARN})
    assert "Set limits.max_seq_len to 128 or less" in refusal(tmp_path, head)
    refusal(tmp_path, head, status=0, limits={"max_seq_len": 128})


@pytest.mark.parametrize(("vocabulary", "status"), [(48, 0), (264, 1)])
def test_a_pickle_is_taken_only_where_its_tensors_need_no_change(tmp_path, vocabulary, status):
    flat = layouts.original_eagle3(EAGLE, tmp_path / "flat", TARGET_LAYERS)
    (flat / "model.safetensors").rename(flat / "pytorch_model.bin")
    head = changed(flat, tmp_path / "head", draft_vocab_size=vocabulary)
    assert ("Save it as safetensors" in refusal(tmp_path, head, status=status)) == bool(status)


@pytest.mark.parametrize(
    ("architecture", "model_type", "stages", "words"),
    [
        ("MixtralForCausalLM", "mixtral", 1, "which vLLM's MixtralForCausalLM does not give out"),
        ("GraniteForCausalLM", "granite", 1, None),
        ("GraniteForCausalLM", "granite", 2, "Set target.pipeline_parallel to 1"),
        ("LlamaForCausalLM", "llama", 2, None),
    ],
)
def test_the_target_must_give_out_its_inner_layers(tmp_path, architecture, model_type, stages, words):
    folder = changed(TARGET, tmp_path / "target", architectures=[architecture], model_type=model_type)
    target = {"model": str(folder), "pipeline_parallel": stages}
    assert (words or "It can be built") in refusal(tmp_path, DFLASH, target, status=int(bool(words)))


def test_gemma_4_lends_its_embeddings_without_their_factor(tmp_path):
    unscaled = changed(DFLASH, tmp_path / "unscaled", aux_hidden_state_layer_ids=[1, 2, 3])
    refusal(tmp_path, unscaled, GEMMA / "target", status=0)
    scaled = layouts.original_dflash(unscaled, tmp_path / "scaled", 4)
    assert "the target's embeddings with Gemma's factor" in refusal(tmp_path, scaled, GEMMA / "target")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tensor_parallel": 2}, None),
        ({"pipeline_parallel": 2}, "does not load beside a target in several stages"),
        ({"tensor_parallel": 4}, "has 2 attention heads, which 4 ranks do not split"),
    ],
)
def test_an_assistant_must_be_able_to_share_its_targets_gpus(tmp_path, keys, words):
    target = {"model": str(GEMMA / "target"), **keys}
    assert (words or "It can be built") in refusal(tmp_path, GEMMA / "assistant", target, status=int(bool(words)))


def test_an_assistant_is_given_as_published_but_without_code(tmp_path):
    wrapped = rewritten(GEMMA / "assistant", tmp_path / "wrapped", lambda name: f"_orig_mod.{name}")
    assert "a wrapper's prefix" in refusal(tmp_path, wrapped, GEMMA / "target")
    head = changed(GEMMA / "assistant", tmp_path / "head", auto_map={"AutoConfig": "org/other--config.Own"})
    repository = build_repository(tmp_path, GEMMA / "target", head, backend="vllm")
    folder = repository / Manifest.read(repository).head.path
    assert layouts.read_config(folder) == layouts.read_config(GEMMA / "assistant")
    assert json.loads((folder / "generation_config.json").read_text())


def test_dspark_stages_are_loaded_only_from_the_families_that_have_them(tmp_path):
    target = changed(TARGET, tmp_path / "target", dspark_target_layer_ids=[5, 6], dspark_block_size=5)
    assert "from which vLLM does not load DSpark stages" in refusal(tmp_path, {"method": "mtp"}, target)


@pytest.mark.parametrize(("asked", "drafted"), [(2, 2), (8, 3)])
def test_a_draft_is_never_longer_than_the_block(tmp_path, asked, drafted):
    repository = build_repository(tmp_path, TARGET, DFLASH, backend="vllm", speculation={"max_draft_tokens": asked})
    config = engine_arguments(repository, Manifest.read(repository))["speculative_config"]
    assert (config["method"], config["num_speculative_tokens"]) == ("dflash", drafted)


def test_a_folder_from_elsewhere_must_hold_the_rewritten_head(tmp_path):
    recipe, made = write_recipe(tmp_path, TARGET, DFLASH, backend="vllm"), tmp_path / "engines"
    cli("engines", recipe, "--out", made)
    adopt = ["repo", recipe, "--out", tmp_path / "repo", "--target-engine", made / "target", "--draft-engine"]
    assert "in the layout that vLLM reads" in cli(*adopt, DFLASH, status=2).output
    cli(*adopt, made / "draft")
