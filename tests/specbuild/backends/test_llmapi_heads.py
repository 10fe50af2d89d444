"""Heads on the llmapi backend: what a check refuses, the memory plan, and the files that a build writes."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.llmapi.releases import read_release
from support.checkpoints import LLAMA_70B
from support.commands import build_repository, cli, write_recipe
from support.llmapi_heads import MTP, QWEN2, write_head, write_target

WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 2048}


def check(tmp_path, draft, target=None, spec=None, status=0, **keys):
    model = {"model": str(write_target(tmp_path / "target", weights=False, **target or {})), **(spec or {})}
    recipe = write_recipe(tmp_path, model, draft, backend="llmapi", gpu="H100", **keys)
    return " ".join(cli("check", recipe, status=status).stdout.split())


@pytest.mark.parametrize(
    ("method", "layers", "own", "cause"),
    [
        ("eagle3", {}, {"norm_before_residual": True}, "norm_before_residual"),
        ("eagle3", {}, {"embed_requires_grad": True}, "embed_requires_grad"),
        ("eagle3", {"model_type": "qwen3"}, {}, "q_norm and k_norm"),
        ("eagle3", WINDOW, {}, "sliding_window = 2048"),
        ("eagle3", {}, {"eagle_aux_hidden_state_layer_ids": [0, 3, 5]}, "embeddings (layer 0)"),
        ("eagle3", {"hidden_act": "gelu"}, {}, "hidden_act = gelu"),
        ("eagle3", {}, {"eagle_aux_hidden_state_layer_ids": [5]}, "one tap"),
        ("dflash", {}, {"sample_from_anchor": True}, "sample_from_anchor"),
        ("dflash", {}, {"draft_vocab_size": 100}, "draft_vocab_size = 100"),
        ("dflash", WINDOW, {"sliding_window_non_causal": True}, "sliding_window_non_causal"),
        ("dflash", {"hidden_size": 32, "head_dim": 8}, {"target_hidden_size": 64}, "another width"),
        ("dflash", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, {}, "rope_scaling of type linear"),
    ],
)
def test_what_upstream_would_ignore_is_refused_by_name(tmp_path, method, layers, own, cause):
    said = check(tmp_path, write_head(tmp_path / "head", method, "speculators", layers, **own), status=1)
    assert re.search(f"{re.escape(cause)}.*which the LLM API does not implement.*`backend: torch`", said)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "needs DSpark, which TensorRT-LLM 1.2.1 lacks. A later release has it"),
        ({"dspark_bonus_anchor": True}, "has sample_from_anchor = false, which the LLM API does not implement"),
        ({"is_neox_style": False}, "has is_neox_style = false, which"),
        ({"causal": True}, "has causal = true, which"),
    ],
)
def test_dspark_needs_a_later_release_and_the_block_that_upstream_computes(machine, tmp_path, keys, words):
    assert words in check(tmp_path, write_head(tmp_path / "head", "dspark", **keys), status=1)


def test_a_window_that_no_request_outgrows_is_no_obstacle(tmp_path):
    head = write_head(tmp_path / "head", "eagle3", "speculators", WINDOW)
    assert "It can be built" in check(tmp_path, head, limits={"max_seq_len": 2048})


@pytest.mark.parametrize(
    ("method", "layers", "own", "need"),
    [
        ("dflash", {}, {}, "DFlash"),
        ("eagle3", {}, {"norm_before_fc": True}, "norm_before_fc"),
        ("eagle3", {}, {"fc_norm": True}, "fc_norm"),
        ("eagle3", {"num_key_value_heads": 1}, {}, "a KV cache of another shape than the target's"),
        ("eagle3", {"num_hidden_layers": 4}, {}, "a KV cache of another shape than the target's"),
    ],
)
def test_what_only_later_releases_have_is_an_error_on_1_2_and_a_warning_without_one(
    machine, tmp_path, method, layers, own, need
):
    head = write_head(tmp_path / "head", method, "speculators", layers, **own)
    lack = f"needs {need}, which TensorRT-LLM 1.2.1"
    assert re.search(f"{lack} lacks. A later release has it.*`backend: torch`", check(tmp_path, head, status=1))
    machine.fit(None)
    assert f"{lack}, the release in the default image, lacks" in check(tmp_path, head)
    machine.fit("1.4.0")
    assert "lacks" not in check(tmp_path, head)


def test_the_target_must_be_one_that_upstream_runs_the_head_in(tmp_path):
    head = write_head(tmp_path / "head", "eagle3")
    assert re.search("heads in Qwen2ForCausalLM.*`backend: torch`", check(tmp_path, head, QWEN2, status=1))
    said = check(tmp_path, {"method": "mtp"}, {"num_nextn_predict_layers": 1}, status=1)
    assert "needs the MTP layers of the model_type llama" in said
    assert "cannot go on without its head" in check(tmp_path, {"model": str(head), "max_seq_len": 64}, status=1)
    said = check(tmp_path, head, {"num_attention_heads": 8}, {"tensor_parallel": 8}, status=1)
    assert "do not split its 4 heads" in said


def test_an_installed_release_is_read_for_its_hosts_and_features(tmp_path):
    (models := tmp_path / "_torch/models").mkdir(parents=True)
    (models / "modeling_new.py").write_text(
        '@register_auto_model("Plain")\nclass A(DecoderModelForCausalLM[B, C]): ...\n\n'
        '@register_auto_model("Host")\n@register_auto_model("Alias")\n'
        "class D(\n    SpecDecOneEngineForCausalLM[E]): ...\n"
        '@register_auto_model("Heir")\nclass F(D): ...\n'
    )
    (models / "modeling_speculative.py").write_text(
        'flag = get("fc_norm")\nclass MTPForCausalLM(Module):\n  case "one" | "two":\nclass G:\n  case "three":\n'
    )
    release = read_release("1.5", tmp_path)
    assert (release.hosts, release.architectures - release.hosts) == ({"Host", "Alias", "Heir"}, {"Plain"})
    assert (release.mtp_types, release.features) == ({"one", "two"}, {"fc_norm"})


@pytest.mark.parametrize("only_for_mtp", [False, True])
def test_a_release_is_read_for_its_wrappers_rollbacks_and_arguments(tmp_path, only_for_mtp):
    rollback = "if self._is_mamba_hybrid_cache:\n    manager.update_mamba_states(accepted)\n"
    files = {
        "_torch/models/modeling_vl.py": (
            '@register_auto_model("NewForCausalLM")\n'
            "class Decoder(Mixin, SpecDecOneEngineForCausalLM[Model,\n    Config]): ...\n"
            '@register_auto_model("NewForConditionalGeneration")\n'
            '@register_input_processor(\n    Processor, model_type="new")\nclass NewVLModel(Base): ...\n'
            '@register_auto_model("OldForConditionalGeneration")\nclass OldVLM(Base[Decoder]): ...\n'
        ),
        "_torch/speculative/sa_worker.py": rollback,
        "_torch/speculative/draft_target.py": "# It never calls update_mamba_states.\n",
        "_torch/speculative/eagle3.py": "if self.is_mtp_eagle:\n    " * only_for_mtp + rollback,
        "llmapi/llm_args.py": "class TorchLlmArgs:\n    disable_mm_encoder: bool\n    # disk_cache_size: int\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    release = read_release("1.5", tmp_path)
    assert release.hosts == {"NewForCausalLM", "NewForConditionalGeneration"}
    assert release.architectures - release.hosts == {"OldForConditionalGeneration"}
    assert release.features == {"lookup_rollback", "disable_mm_encoder", *["eagle3_rollback"] * (not only_for_mtp)}


def test_the_memory_plan_has_the_head_and_the_cache_that_each_release_gives_it(machine, tmp_path):
    def planned(draft, version, target=None):
        machine.fit(version)
        keys = {"gpu_memory_gib": 400, "limits": {"max_seq_len": 32000}}
        said = check(tmp_path, draft, LLAMA_70B | (target or {}), **keys)
        return [
            float(re.search(f"{term} ([.0-9]+)", said)[1]) for term in ("draft weights", "draft KV cache", "workspace")
        ]

    def sized(method):
        head = write_head(tmp_path / method, method)
        config = json.loads((head / "config.json").read_text()) | LLAMA_70B | {"num_hidden_layers": 1, "head_dim": 128}
        (head / "config.json").write_text(json.dumps(config))
        (head / "model.safetensors").write_text("These weights must not be read.")
        return head

    # One layer of this size has 1.6 GiB of weights, and 1 GiB of cache for the batch. The taps of a step take 1.5 GiB.
    assert planned(sized("eagle3"), "1.4.0") == [2.1, 1.0, 3.2]
    assert planned(sized("eagle3"), "1.2.1") == [2.1, 2.9, 3.2]
    assert planned(sized("dflash"), "1.4.0") == [2.0, 1.0, 4.3]
    assert planned({"method": "mtp"}, "1.2.1", MTP) == [1.6, 2.9, 1.8]


def test_a_build_renames_the_tensors_of_all_shards_and_changes_no_value(tmp_path):
    head = write_head(tmp_path / "head", "eagle3", "speculators", {"num_hidden_layers": 2})
    stored = load_file(head / "model.safetensors")
    (head / "model.safetensors").unlink()
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for file in set(homes.values()):
        save_file({name: stored[name] for name in stored if homes[name] == file}, head / file)
    (head / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    repository = build_repository(tmp_path, write_target(tmp_path / "target"), head, backend="llmapi")
    written = load_file(repository / Manifest.read(repository).head.path / "model.safetensors")
    del stored["t2d"], stored["embed_tokens.weight"]
    stored["layers.1.hidden_norm.weight"] = stored.pop("layers.1.input_layernorm.weight")
    np.testing.assert_equal(written, {name.replace("layers.", "midlayer."): value for name, value in stored.items()})
    again = cli("build", tmp_path / "recipe.yaml", "--out", tmp_path / "again")
    assert "Reused the EAGLE-3 head" in again.stderr


@pytest.mark.parametrize("layers", [1, 2])
def test_a_head_from_elsewhere_must_be_the_converted_one(tmp_path, layers):
    head = write_head(tmp_path / "head", "eagle3", "speculators", {"num_hidden_layers": layers})
    recipe = write_recipe(tmp_path, write_target(tmp_path / "target"), head, backend="llmapi")
    cli("engines", recipe, "--out", tmp_path / "made")
    command = ["repo", recipe, "--target-engine", tmp_path / "made/target", "--out", tmp_path / "repo"]
    assert "layout that the LLM API reads" in cli(*command, "--draft-engine", head, status=2).stderr
    cli(*command, "--draft-engine", tmp_path / "made/draft")
