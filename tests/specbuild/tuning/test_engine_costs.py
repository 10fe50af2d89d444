"""What `tune` estimates for TensorRT-LLM's engines, and where it and `init` send a small target."""

import json
import re
import shlex

import pytest
import yaml

from benchmarks import engine_load
from specbuild.models.plan import make_plan
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from specbuild.tuning.costs import estimated_costs
from specserve.machine.gpu_catalog import gpu_named
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
LARGE = {"quantization": "fp8", "kv_cache_quantization": "fp8", "tensor_parallel": 2}
LLAMA, EAGLE = "meta-llama/Llama-3.1-8B-Instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """So `init` has only the names of the hub's models to judge by."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def pair(tmp_path, size, draft_gpu=0, **keys):
    def model(name):
        shape = dict(zip(KEYS, SHAPES[name], strict=True), num_key_value_heads=8, vocab_size=128256)
        return str(write_checkpoint(tmp_path / name, weights=False, max_position_embeddings=8192, **shape))

    tmp_path.mkdir(exist_ok=True)
    (tmp_path / "texts.txt").write_text("Hello\n")
    target = {"model": model(size), **(LARGE | {"calibration": "texts.txt"} if size == "70B" else {})}
    keys = {"backend": "tensorrt", "limits": {"max_seq_len": 8192, "max_batch_size": 16}} | keys
    return write_recipe(tmp_path, target, {"model": model("1B"), "gpus": [draft_gpu]}, **keys)


def costs_of(recipe, context):
    plan = make_plan(load_recipe(recipe), Cache())
    return estimated_costs(plan, plan.draft, gpu_named("H100"), context)[0]


def tune(recipe, gpu="H100", status=0):
    return json.loads(cli("tune", recipe, "--acceptance", 0.75, "--gpu", gpu, "--json", status=status).stdout)


@pytest.mark.parametrize(("size", "step_ms", "round_ms"), [("8B", 6.3, 15.8), ("70B", 14, 23.8)])
def test_it_agrees_with_the_documented_estimates(tmp_path, size, step_ms, round_ms):
    costs = costs_of(pair(tmp_path, size), 500)
    assert (1000 * costs.round(0), 1000 * costs.round(4)) == pytest.approx((step_ms, round_ms), rel=0.05)


@pytest.mark.parametrize("shares_gpu", [True, False])
@pytest.mark.parametrize(("length", "load"), [(200, 1), (200, 2), (200, 8), (7000, 8), (7000, 16)])
def test_under_load_it_predicts_what_a_simulated_scheduler_does(tmp_path, shares_gpu, length, load):
    costs = costs_of(pair(tmp_path, "70B", draft_gpu=1 if shares_gpu else 2), length + 400)
    tokens = sum(0.8**position for position in range(5))
    simulated = engine_load.speedup([length] * load, draft_tokens=4, shares_gpu=shares_gpu)
    # The simulation leaves out the reading of KV caches, so it is compared with the step of one request.
    assert tokens * costs.round(0) / costs.round(4, load) == pytest.approx(simulated, rel=0.2)


def test_only_a_small_target_that_gains_little_is_sent_to_a_head(tmp_path):
    small, large = pair(tmp_path / "small", "8B", 1), pair(tmp_path / "large", "70B", 2)
    _, advice = tune(small, status=1)["advice"]
    assert "--backend llmapi --draft HEAD" in advice
    assert "EAGLE-3" in cli("tune", small, "--acceptance", 0.75, "--gpu", "H100", status=1).stdout
    assert tune(large)["advice"] == tune(small, gpu="L4")["advice"] == []


def test_it_names_what_would_cut_the_gain_under_load(tmp_path):
    limits = {"max_seq_len": 1024, "max_batch_size": 16, "max_num_tokens": 2048}
    sharing, queueing = tune(pair(tmp_path, "70B", limits=limits))["advice"]
    assert "draft.gpus" in sharing
    assert "only 4 of 16 requests" in queueing


@pytest.mark.parametrize(
    ("target", "flags", "backend", "draft", "note"),
    [
        (LLAMA, [], "llmapi", EAGLE, "pass --backend tensorrt"),
        ("Qwen/Qwen3-8B", [], "torch", "z-lab/Qwen3-8B-DFlash-b16", "pass --backend tensorrt"),
        (LLAMA, ["--draft", "org/small"], "tensorrt", "org/small", f"--backend llmapi --draft {EAGLE}"),
        (LLAMA, ["--backend", "tensorrt"], "tensorrt", None, EAGLE),
        ("org/Mine-7.5b", [], "tensorrt", None, "--draft HEAD"),
        ("org/Mixtral-8x7B", [], "tensorrt", None, None),
        ("org/Qwen3-30B-A3B", [], "tensorrt", None, None),
        ("meta-llama/Llama-3.3-70B-Instruct", [], "tensorrt", None, None),
        (LLAMA, ["--backend", "cpu"], "cpu", None, None),
    ],
)
def test_init_gives_a_small_target_a_head_unless_it_is_told_otherwise(machine, target, flags, backend, draft, note):
    result = cli("init", "--target", target, *flags, "--out", "-")
    recipe = yaml.safe_load(result.stdout)
    assert (recipe["backend"], recipe.get("draft", {}).get("model")) == (backend, draft)
    assert note in result.stderr if note else "Note:" not in result.stderr


def test_init_sizes_a_folder_by_its_weights_and_its_advice_can_be_followed(machine, tiny_target):
    assert "--draft HEAD" in cli("init", "--target", tiny_target, "--out", "-").stderr
    machine.fit("1.1.0")  # It lacks the LLM API that we use, so the recipe stays on engines.
    result = cli("init", "--target", LLAMA, "--out", "-")
    assert yaml.safe_load(result.stdout)["backend"] == "tensorrt"
    flags = shlex.split(re.search(r"Pass `(.+?)`", result.stderr)[1])
    assert yaml.safe_load(cli("init", "--target", LLAMA, *flags, "--out", "-").stdout)["draft"]["model"] == EAGLE
