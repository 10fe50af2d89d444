"""What is refused before a GPU build, and the memory plan. None of it needs a GPU."""

import re
from pathlib import Path

import pytest
import yaml

import specbuild
from specbuild.backends.tensorrt.settings import EngineSettings, footprint
from specbuild.models.memory import GIB, plan_memory
from specbuild.models.plan import make_plan
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from specserve.machine.gpu_catalog import gpu_named
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe

RECIPES = Path(specbuild.__file__).parent / "recipes"
KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "Llama-3.3-70B-Instruct": (8192, 28672, 80, 64, 8, 128256),
    "Llama-3.1-8B-Instruct": (4096, 14336, 32, 32, 8, 128256),
    "Llama-3.2-1B-Instruct": (2048, 8192, 16, 32, 8, 128256),
    "Qwen2.5-14B-Instruct": (5120, 13824, 48, 40, 8, 152064),
    "Qwen2.5-0.5B-Instruct": (896, 4864, 24, 14, 2, 151936),
}


def shaped_like(tmp_path, name):
    return write_checkpoint(tmp_path / name, weights=False, **dict(zip(KEYS, SHAPES[name], strict=True)))


def dry_run(recipe, *options, status=0):
    return cli("build", recipe, "--out", recipe.parent / "out", "--dry-run", *options, status=status).stderr


@pytest.mark.parametrize(
    ("keys", "gpu", "message"),
    [
        ({"kv_cache_quantization": "fp8"}, "H100", "would turn paged context attention off"),
        ({"kv_cache_quantization": "int8"}, "H100", "must be 'none' or 'fp8'"),
        ({"dtype": "float32"}, "H100", "Use float16 or bfloat16"),
        ({"quantization": "fp8"}, "H100", "Set target.calibration"),
        ({"quantization": "fp8", "calibration": "gone.txt"}, "H100", "is not a file"),
        ({"calibration": "recipe.yaml"}, "H100", "uses none"),
        (
            {"quantization": "fp8", "calibration": "recipe.yaml"},
            "A100-80GB",
            "A100-80GB is SM 80. Use one of none, int8",
        ),
        ({"quantization": "int8"}, "B200", "not data-centre Blackwell"),
        ({"quantization": "awq", "calibration": "recipe.yaml"}, "H100", "multiples of 128"),
        ({}, "T4", "does not run on this GPU"),
        ({}, "H1000", "is not one of T4"),
        ({"tensor_parallel": 3}, "H100", "Use one of 1, 2, 4."),
        ({"tensor_parallel": 2, "gpus": [0]}, "H100", "one GPU for each"),
        ({"gpus": [1, 1]}, "H100", "different GPU numbers"),
        ({"build_flags": ["--max_seq_len 9"]}, "H100", "Set limits.max_seq_len instead"),
        ({"build_flags": ["--context_fmha", "disable"]}, "H100", "breaks speculation"),
        ({"build_flags": ["--use_paged disable"]}, "H100", "holds --use_paged"),
        ({"build_flags": ["--multiple_profile enable"]}, "H100", "Did you mean --multiple_profiles"),
        ({"build_flags": ["--multiple_profiles yes"]}, "H100", "one of enable, disable"),
        ({"build_flags": ["--workers 2; reboot"]}, "H100", "whole number"),
        ({"build_flags": ["--multiple_profiles enable --opt_num_tokens 8"]}, "H100", "Drop one"),
        ({"build_flags": ["--reduce_fusion enable"]}, "H100", "drops without a Llama on several GPUs"),
    ],
)
def test_what_upstream_would_refuse_late_or_undo_is_refused_now(tmp_path, tiny_target, keys, gpu, message):
    recipe = write_recipe(tmp_path, {"model": str(tiny_target), **keys}, backend="tensorrt")
    assert message in dry_run(recipe, "--gpu", gpu, status=2)


def test_a_window_or_a_step_shorter_than_the_sequence_is_refused(tmp_path):
    mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 1024}
    model = write_checkpoint(tmp_path / "model", weights=False, **mistral)
    message = dry_run(write_recipe(tmp_path, model, backend="tensorrt", limits={"max_num_tokens": 100}), status=2)
    assert "sliding_window = 1024" in message
    assert "limits.max_num_tokens is 100" in message


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"mlp_bias": True}, "mlp_bias"),
        ({"attention_bias": True, "model_type": "qwen3", "architectures": []}, "attention_bias"),
    ],
)
def test_biases_that_the_converter_would_drop_are_refused(tmp_path, config, name):
    model = write_checkpoint(tmp_path / "model", weights=False, **config)
    assert f"has {name}, which" in dry_run(write_recipe(tmp_path, model, backend="tensorrt"), status=2)


def test_70b_in_16_bits_with_an_8b_draft_is_refused_on_80_gib_with_the_sums(tmp_path):
    pair = (shaped_like(tmp_path, name) for name in ("Llama-3.3-70B-Instruct", "Llama-3.1-8B-Instruct"))
    message = dry_run(write_recipe(tmp_path, *pair, backend="tensorrt", gpu="A100-80GB"), status=2)
    # 70.55 and 8.03 billion parameters; 320 and 128 KiB of keys and values for each of 4,160 and 4,128 tokens.
    assert "target weights 131.4 + target KV cache 1.3 + draft weights 15.0 + draft KV cache 0.5" in message
    assert re.search(r"= 16\d\.\d GiB of 80.0", message)


@pytest.mark.parametrize(("memory", "sequences"), [(80, 8), (None, 8), (30, 4)])
def test_budgets_are_absolute_and_fit_whichever_engine_loads_first(tmp_path, memory, sequences):
    pair = (shaped_like(tmp_path, name) for name in ("Llama-3.1-8B-Instruct", "Llama-3.2-1B-Instruct"))
    plan = make_plan(
        load_recipe(write_recipe(tmp_path, *pair, backend="tensorrt", limits={"max_seq_len": 8192})), Cache()
    )
    parts = [footprint(EngineSettings(plan, model)) for model in plan.models]
    budgets = plan_memory(parts, 8, memory).kv_tokens
    assert [budgets[part.role] // part.sequence_tokens for part in parts] == [sequences] * 2
    for order in (parts, parts[::-1]):
        free = (memory or 80) * GIB
        for part in order:
            free -= part.weights + part.workspace
            assert budgets[part.role] * part.kv_per_token <= 0.95 * free
            free -= budgets[part.role] * part.kv_per_token


@pytest.mark.parametrize(
    ("name", "gpu"), [("llama-3.1-8b", "A100-40GB"), ("llama-3.3-70b-fp8", "H100"), ("qwen2.5-14b", "L40S")]
)
def test_the_example_recipes_fit_the_gpus_that_they_name(tmp_path, name, gpu):
    recipe = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    for role in ("target", "draft"):
        recipe[role]["model"] = str(shaped_like(tmp_path, Path(recipe[role]["model"]).name))
    if "calibration" in recipe["target"]:
        recipe["target"]["calibration"] = str(RECIPES / recipe["target"]["calibration"])
    said = dry_run(write_recipe(tmp_path, **recipe), "--gpu", gpu)
    assert "Note: GPU 0: target weights" in said
    assert "Warning: The KV caches" not in said


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("h100", "H100"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("rtx4090", "RTX-4090"),
    ],
)
def test_gpus_are_known_by_their_usual_names(given, name):
    assert gpu_named(given).name == name
