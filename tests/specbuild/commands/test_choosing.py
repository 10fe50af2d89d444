"""The backend that `init` and `--target` choose is one that `check` passes."""

import re
import shlex

import pytest
import yaml
from safetensors.numpy import load_file, save_file

from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import cli
from support.current_models import CURRENT, write_assistant, write_current
from support.full_size_configs import write_full_size

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    folder = tmp_path_factory.mktemp("current")
    for family in CURRENT:
        write_current(folder / family, family)
    write_assistant(folder / "assistant")
    return folder


def init(tmp_path, target, *flags, status=0):
    """The recipe that `init` writes and what it says, after `check` has given that status."""
    said = cli("init", "--target", target, *flags, "--out", tmp_path / "recipe.yaml", "--force").stderr
    cli("check", tmp_path / "recipe.yaml", status=status)
    return yaml.safe_load((tmp_path / "recipe.yaml").read_text()), said


@pytest.mark.parametrize("flags", [[], ["--gpu", "H100"]])
@pytest.mark.parametrize("family", CURRENT)
def test_check_passes_what_init_writes_for_a_current_model(tmp_path, current, family, flags):
    recipe, said = init(tmp_path, current / family, *flags)
    has_head = CURRENT[family].drafter == "mtp"
    assert recipe.get("draft") == ({"method": "mtp"} if has_head else None)
    on_cpu = not flags and family in ("qwen3.5", "lfm2", "gemma-4")
    assert recipe["backend"] == ("cpu" if on_cpu else "vllm" if flags or has_head else "torch")
    assert (f"so the recipe is for {recipe['backend']}" in said) != on_cpu
    assert "Warning" not in said


def test_the_usual_backend_and_one_that_is_named_are_kept(tmp_path, tiny_target, current):
    assert init(tmp_path, tiny_target)[0]["backend"] == "cpu"
    assert init(tmp_path, tiny_target, "--gpu", "H100")[0]["backend"] == "tensorrt"
    assert init(tmp_path, current / "qwen3.5", "--backend", "vllm")[0]["draft"] == {"method": "mtp"}
    recipe, said = init(tmp_path, current / "qwen3.5", "--backend", "tensorrt", status=1)
    assert (recipe["backend"], "draft" in recipe) == ("tensorrt", False)
    assert re.search(r"will refuse this recipe as it is\. .*`backend: vllm`", said)


def test_an_installed_engine_comes_first(tmp_path, machine, current, tiny_target, monkeypatch):
    assert init(tmp_path, current / "gpt-oss")[0]["backend"] == "llmapi"
    monkeypatch.setattr("specbuild.recipe.starter.tensorrt_llm_version", lambda: None)
    monkeypatch.setenv("SPECSERVE_VLLM_PYTHON", "/usr/bin/python3")
    assert init(tmp_path, tiny_target)[0]["backend"] == "vllm"


def test_a_head_that_a_fine_tune_dropped_is_left_out(tmp_path):
    write_current(model := tmp_path / "model", "qwen3.5")
    tensors = load_file(model / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if not name.startswith("mtp.")}, model / "model.safetensors"
    )
    assert "draft" not in init(tmp_path, model)[0]


def test_an_assistant_goes_to_a_backend_that_runs_it(tmp_path, current):
    assert init(tmp_path, current / "gemma-4", "--draft", current / "assistant")[0]["backend"] == "vllm"


def test_a_large_model_gets_the_gpus_and_nodes_that_hold_it(tmp_path):
    recipe, _ = init(tmp_path, write_checkpoint(tmp_path / "70b", weights=False, **LLAMA_70B), "--gpu", "H100")
    assert (recipe["backend"], recipe["target"]["tensor_parallel"]) == ("tensorrt", 2)
    recipe, said = init(tmp_path, write_full_size(tmp_path / "glm", "glm-5", **FP8), "--gpu", "H100")
    assert [recipe["target"][key] for key in ("tensor_parallel", "pipeline_parallel", "nodes")] == [8, 2, 2]
    assert "so the recipe takes 16" in said


def test_a_model_that_cannot_be_read_gets_the_usual_backend_and_a_warning(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    done = cli("init", "--target", "org/absent", "--out", "-")
    assert yaml.safe_load(done.stdout)["backend"] == "cpu"
    assert "The models cannot be read here" in done.stderr


def test_without_a_recipe_torch_takes_what_cpu_refuses(current):
    done = cli("generate", "Hi", "--target", current / "gpt-oss", "--max-tokens", 2)
    assert "so it runs on torch" in done.stderr


@pytest.mark.parametrize("command", [["generate", "Hi"], ["serve", "--dry-run"]])
def test_without_a_recipe_a_refusal_names_the_backend_and_a_command_that_works(tmp_path, current, command):
    refusal = cli(*command, "--target", current / "glm-5", status=2).stderr
    assert "The vllm backend does" in refusal
    *_, target = shlex.split(re.search(r"`specserve init (.+?)`", refusal)[1])
    assert init(tmp_path, target)[0]["backend"] == "vllm"
