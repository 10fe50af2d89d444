"""Heads in `check`, `build`, `init` and `deploy`. Nothing here needs torch."""

import json
import os
import re
import subprocess

import jsonschema
import pytest
import yaml

from heads import layouts
from heads.loading import RANDOM, TARGET, TARGET_LAYERS, changed, check, plan_for
from specbuild.errors import RecipeError
from specbuild.models.heads.sizes import own_parameters
from specbuild.recipe import parse_recipe
from specserve.runtime.api.manifest import Manifest
from support.checkpoints import write_checkpoint
from support.commands import SPECSERVE, build_repository, cli, write_recipe
from support.hub import running_hub

EAGLE, DFLASH = RANDOM["eagle3-plain"], RANDOM["dflash-plain"]


@pytest.fixture
def flat(tmp_path):
    """Makes a head in its original layout, with other keys. None removes one."""

    def make(method, **keys):
        rewrite, head = (layouts.original_eagle3, EAGLE) if method == "eagle3" else (layouts.original_dflash, DFLASH)
        return changed(rewrite(head, tmp_path / "flat", TARGET_LAYERS), tmp_path / "changed", **keys)

    return make


@pytest.mark.parametrize(
    ("method", "keys", "taps"),
    [
        ("eagle3", {}, [2, 4, 5]),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [6, 1, 3]}, [1, 3, 6]),
        # SpecForge, Model Optimizer and DeepSpec count the layer that a state leaves.
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}}, [2, 4, 8]),
        (
            "eagle3",
            {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 2, 6], "num_target_layers": 8},
            [2, 3, 7],
        ),
        ("dflash", {}, [2, 4, 6]),
        ("dflash", {"dflash_config": {"mask_token_id": 3}}, [2, 6]),
    ],
)
def test_each_format_numbers_the_tapped_layers_in_its_own_way(flat, method, keys, taps):
    head = plan_for(flat(method, **keys)).head
    assert (head.method, head.shape.taps) == (method, taps)


def test_a_head_that_calls_itself_a_llama_is_known_by_its_tensors_or_by_the_recipe(tmp_path, flat):
    head = flat("eagle3", draft_vocab_size=None, head_dim=None, model_type="qwen2", sliding_window=4)
    shape = plan_for(head).head.shape
    assert (shape.method, shape.windows, shape.attention_bias) == ("eagle3", [None], False)
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    assert "set draft.method" in check(tmp_path, head, status=2)
    assert "EAGLE-3 head" in check(tmp_path, {"model": str(head), "method": "eagle3"}, status=0)


@pytest.mark.parametrize(
    ("method", "keys", "words"),
    [
        ("eagle3", {"medusa_num_heads": 4}, "does not run: Medusa"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "does not run: P-EAGLE"),
        ("eagle3", {"speculators_model_type": "xpress"}, "does not run: 'xpress'"),
        ("dflash", {"rope_is_neox_style": False}, "'rope_is_neox_style' = False"),
        ("dflash", {"dflash_config": {"selector_rank": 8}}, "does not run: DFlash 2"),
        ("dflash", {"conv_kernel_size": 2}, "'conv_kernel_size' = 2"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "a_new_idea": 3}}, "'a_new_idea' = 3"),
        ("dflash", {"use_swa": True}, "'use_swa' = True"),
        ("dflash", {"is_causal": True}, "is_causal is True"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 7]}}, "differs from one trainer"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": "1"}}, "a list of different layers"),
        ("dflash", {"dflash_config": {"mask_token_id": 264}}, "mask_token_id is 264"),
        ("dflash", {"block_size": None}, "block_size is None"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "'use_aux_hidden_state' = False"),
        ("eagle3", {"eagle_config": []}, None),
        ("eagle3", {"eagle_config": "yes"}, "it must be an object"),
        ("eagle3", {"eagle_config": {"use_last_layernorm": True, "parallel_draft_step": 1}}, None),
        ("eagle3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type dynamic"),
        ("eagle3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("eagle3", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("eagle3", {"model_type": "kimi_k2"}, "model_type 'kimi_k2'"),
        ("eagle3", {"norm_output": "false"}, "it must be true or false"),
        ("eagle3", {"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
    ],
)
def test_a_key_that_changes_the_maths_is_honoured_or_refused_by_name(tmp_path, flat, method, keys, words):
    assert (words or "It can be built") in check(tmp_path, flat(method, **keys), status=2 if words else 0)


@pytest.mark.parametrize(
    ("head", "keys", "target", "words"),
    [
        (EAGLE, {}, {"hidden_size": 64}, "reads hidden states of width 32, but the target .* has 64"),
        (EAGLE, {}, {"vocab_size": 320}, "a vocabulary of 264 tokens, but the target .* has 320"),
        (DFLASH, {}, {"num_hidden_layers": 4}, r"layers \[2, 4, 6\], counted from 0, but the target .* has 4"),
        (DFLASH, {"num_target_layers": 36}, {}, "a target of 36 layers"),
        (EAGLE, {"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
        (RANDOM["eagle3-norm-before-fc"], {"norm_before_fc": False}, {}, "the tensor 'input_norm.weight'"),
        (EAGLE, {"eagle_aux_hidden_state_layer_ids": [2, 4]}, {}, r"fc.weight in the shape \[32, 96\]"),
    ],
)
def test_a_head_must_fit_its_target_and_its_own_tensors(tmp_path, head, keys, target, words):
    sizes = {"hidden_size": 32, "num_hidden_layers": 8, "vocab_size": 264}
    folder = write_checkpoint(tmp_path / "tiny-target", weights=False, **sizes | target)
    assert re.search(words, check(tmp_path, changed(head, tmp_path / "head", **keys), target=folder))


def test_a_head_for_a_target_of_another_name_gets_a_warning(tmp_path):
    assert "was trained for 'tiny-target'" in check(tmp_path, EAGLE, status=0)
    (tmp_path / "Tiny-Target").symlink_to(TARGET)
    assert "was trained for" not in check(tmp_path, EAGLE, status=0, target=tmp_path / "Tiny-Target")


@pytest.mark.parametrize(
    ("draft", "keys", "status", "words"),
    [
        ({"model": str(DFLASH)}, {"backend": "cpu"}, 1, "the cpu backend does not run. .*`backend: torch`.* runs it"),
        ({"model": str(DFLASH)}, {"backend": "tensorrt"}, 1, "the tensorrt backend does not run. .*`backend: torch`"),
        ({"model": str(EAGLE), "method": "dflash"}, {}, 2, "that of a head for EAGLE-3"),
        ({"model": str(EAGLE), "method": "model"}, {}, 2, "set it to eagle3"),
        ({"model": str(EAGLE), "quantization": "int8"}, {}, 1, "draft.quantization is int8, but a head"),
        ({"method": "mtp"}, {}, 1, "It has no MTP layers"),
        ({"method": "mtp", "model": str(TARGET)}, {}, 2, "is not a Gemma 4 assistant.* is inside the target"),
        ({"method": "eagle3"}, {}, 2, "draft.model is missing"),
        (None, {"target": EAGLE}, 2, "is a draft head, which cannot answer"),
        (None, {"target": {"model": str(TARGET), "method": "eagle3"}}, 2, "only a draft takes"),
    ],
)
def test_a_recipe_that_cannot_run_a_head_says_what_would(tmp_path, draft, keys, status, words):
    assert re.search(words, check(tmp_path, draft, status, **keys))


def test_the_memory_plan_counts_the_head_and_the_hidden_states_that_are_kept_for_it(tmp_path):
    """The sizes are those of Llama 3.1 8B and of its published EAGLE-3 head."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 128256, "torch_dtype": "bfloat16", "max_position_embeddings": 8192, "model_type": "llama"}
    target = write_checkpoint(tmp_path / "target", weights=False, num_hidden_layers=32, **sizes)
    (head := tmp_path / "head").mkdir()
    (head / "config.json").write_text(json.dumps(sizes | {"num_hidden_layers": 1, "draft_vocab_size": 32000}))
    (head / "pytorch_model.bin").touch()
    output = check(tmp_path, head, 0, target=target, gpu="H100", limits={"max_batch_size": 32})
    # 425 million weights, and embeddings that a pickle may hold. A token takes 4 KiB of KV and 24 KiB of states.
    assert "draft weights 1.8 + draft KV cache 3.5" in output


def test_a_head_has_its_own_copy_of_an_lm_head_that_is_on_another_gpu():
    head = plan_for(DFLASH).head
    assert own_parameters(head, is_split=True) - own_parameters(head, is_split=False) == 264 * 32


def test_a_block_sets_the_draft_length_unless_the_recipe_does(tmp_path):
    head = changed(DFLASH, tmp_path / "head", block_size=16)
    manifest = Manifest.read(build_repository(tmp_path, TARGET, head, backend="torch"))
    assert (manifest.max_draft_tokens, manifest.draft, manifest.head.shape) == (15, None, plan_for(head).head.shape)
    assert plan_for(head, speculation={"max_draft_tokens": 4}).recipe.speculation.max_draft_tokens == 4
    assert plan_for(EAGLE).recipe.speculation.max_draft_tokens == 8


def test_a_head_goes_through_the_stages_of_a_build(tmp_path):
    recipe, made = write_recipe(tmp_path, TARGET, EAGLE, backend="torch"), tmp_path / "engines"
    assert "EAGLE-3 head" in cli("build", recipe, "--out", made, "--dry-run").stdout
    cli("engines", recipe, "--out", made)
    adopt = ["repo", recipe, "--out", tmp_path / "repo", "--target-engine", made / "target", "--draft-engine"]
    assert "does not hold the config and weights of the EAGLE-3" in cli(*adopt, made / "target", status=2).output
    cli(*adopt, made / "draft")
    manifest = Manifest.read(tmp_path / "repo")
    assert f"{manifest.head.path}/model.safetensors" in manifest.files


def test_a_head_on_the_hub_is_checked_against_its_tensors_without_fetching_them(tmp_path):
    with running_hub() as hub:
        hub.publish("org/head", changed(EAGLE, tmp_path / "head", norm_before_fc=True))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        command = [*SPECSERVE, "check", write_recipe(tmp_path, TARGET, "org/head", backend="torch")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "The EAGLE-3 head org/head lacks the tensor input_norm.weight" in done.stdout, done.stderr
    assert hub.downloads == ["org/head/config.json"]


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        (["--draft", EAGLE], "cpu"),
        (["--draft", "org/Qwen3-DFlash-b16"], "torch"),
        (["--draft", TARGET], "cpu"),
        (["--method", "mtp"], "vllm"),
    ],
)
def test_init_chooses_a_backend_that_runs_the_head(arguments, backend):
    recipe = yaml.safe_load(cli("init", "--target", TARGET, *arguments, "--out", "-").stdout)
    assert parse_recipe(recipe).backend == backend
    jsonschema.validate(recipe, json.loads(cli("schema").stdout))


@pytest.mark.parametrize("draft", [{}, {"method": "eagle3"}])
def test_an_editor_asks_for_the_model_of_any_other_draft(draft):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").stdout))
    (fault,) = validator.iter_errors({"backend": "torch", "target": {"model": "org/model"}, "draft": draft})
    assert "'model' is a required property" in [reason.message for reason in fault.context]


def test_serve_takes_a_head_without_a_recipe():
    assert "DFlash head" in cli("serve", "--target", TARGET, "--draft", DFLASH, "--dry-run").stdout


def test_pods_get_a_recipe_with_mtp_that_reads_the_same(tmp_path):
    recipe = write_recipe(tmp_path, "org/model", {"method": "mtp"}, backend="llmapi")
    config_map = next(yaml.safe_load_all(cli("deploy", recipe, "--no-plan", "--allow-anonymous").stdout))
    assert parse_recipe(yaml.safe_load(config_map["data"]["recipe.yaml"])).draft.method == "mtp"
    with pytest.raises(RecipeError, match=r"draft\.model"):
        parse_recipe({"backend": "llmapi", "target": {"model": "org/model"}, "draft": {"model": ""}})
