"""What the engines' memory plans make of latent attention, recurrent layers, windows and pipelines."""

import math
import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from specbuild.models.sizes import sizes_of
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from support import vllm
from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import cli, write_recipe
from support.current_models import write_current
from support.full_size_configs import FULL_SIZE, write_full_size

MIB = 2**20
NO_DRAFTS = {"speculation": {"prompt_lookup": False}}


def build(model, backend="vllm", spec=None, **keys):
    return Build(parse_recipe({"backend": backend, "target": {"model": str(model), **(spec or {})}, **keys}))


def footprint(*arguments, **keys):
    return build(*arguments, **keys).builder.footprint()


# As their model cards give them, in billions. Those of Qwen3.5 and Llama 4 count their vision towers too.
@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("qwen3.5-27b", 27, 27),
        ("qwen3.5-35b-a3b", 35, 3),
        ("nemotron-3-nano", 31.6, 3.6),
        ("lfm2-1.2b", 1.17, 1.17),
        ("deepseek-v3", 671, 37),
        ("glm-5", 744, 40),
        ("deepseek-v4-flash", 284, 13),
        ("gemma-4-31b", 30.7, 30.7),
        ("gpt-oss-120b", 116.8, 5.1),
        ("llama-4-scout", 109, 17),
    ],
)
def test_a_config_gives_the_published_numbers_of_parameters(tmp_path, name, total, active):
    sizes = sizes_of(build(write_full_size(tmp_path, name)).plan.target.checkpoint)
    assert sizes.parameters / 1e9 == pytest.approx(total, rel=0.012)
    used = sizes.layer_parameters * sizes.share_touched(1)  # Cards differ in which tables they count as active.
    assert used / 1e9 < 1.02 * active < 1.03 * (used + sizes.table_parameters) / 1e9


@pytest.mark.parametrize("backend", ["vllm", "llmapi"])
@pytest.mark.parametrize(
    ("name", "changes", "ranks", "expected"),
    [
        ("deepseek-v3", {}, 8, 61 * 576 * 2),  # the 70 KB of DeepSeek's paper, whole on every rank
        ("glm-5", {}, 8, 78 * (576 * 2 + 132)),
        ("glm-5", {"index_topk_freq": 4, "index_skip_topk_offset": 3}, 8, 78 * 576 * 2 + 21 * 132),
        ("glm-5", {"index_topk_pattern": "FS" * 39}, 8, 78 * 576 * 2 + 39 * 132),
        ("deepseek-v4-flash", {}, 4, math.ceil(21 * (584 + 132) / 4 + 20 * 584 / 128)),
        ("qwen3.5-27b", {}, 2, 16 * 2 * 2 * 256 * 2),
        ("nemotron-3-nano", {}, 4, 6 * 2 * 1 * 128 * 2),  # Each rank has a copy of one of the two KV heads.
    ],
)
def test_a_token_takes_rows_only_in_the_layers_that_cache_it(tmp_path, backend, name, changes, ranks, expected):
    (part,) = footprint(write_full_size(tmp_path, name, **changes), backend, {"tensor_parallel": ranks})
    assert part.kv_per_token == expected


@pytest.mark.parametrize(
    ("name", "windowed", "whole"),
    [
        ("gemma-4-31b", 50 * 2 * 16 * 256 * 2, 10 * 2 * 4 * 512 * 2),
        ("gemma-4-e2b", 12 * 2 * 256 * 2, 3 * 2 * 512 * 2),  # Its last 20 layers read the caches of earlier ones.
        ("gpt-oss-120b", 18 * 2 * 8 * 64 * 2, 18 * 2 * 8 * 64 * 2),
        ("llama-4-scout", 36 * 2 * 8 * 128 * 2, 12 * 2 * 8 * 128 * 2),
    ],
)
def test_vllm_keeps_only_a_window_where_the_llm_api_keeps_every_token(tmp_path, name, windowed, whole):
    model, limits = write_full_size(tmp_path, name), {"max_seq_len": 131072, "max_num_tokens": 4096}
    window = FULL_SIZE[name].get("sliding_window") or FULL_SIZE[name]["attention_chunk_size"]
    (ours,), (theirs,) = (footprint(model, backend, limits=limits, **NO_DRAFTS) for backend in ("vllm", "llmapi"))
    assert (ours.kv_per_token, ours.request_bytes) == (whole, pytest.approx((window + 16) * windowed, rel=0.04))
    assert ours.reserved_bytes == 2 * 4096 * windowed  # two steps of prompts, for all requests together
    assert (theirs.kv_per_token, theirs.request_bytes) == (windowed + whole, 0)


def test_each_drafted_token_takes_a_copy_of_the_recurrent_state(tmp_path):
    model, state = write_full_size(tmp_path, "qwen3.5-27b"), 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)

    def target(backend, **speculation):
        return footprint(model, backend, speculation=speculation, limits={"max_batch_size": 32})[0]

    assert target("llmapi", prompt_lookup=False).reserved_bytes == 32 * state
    assert target("llmapi", max_draft_tokens=3).reserved_bytes == 32 * 5 * state
    assert target("vllm", prompt_lookup=False).request_bytes == pytest.approx(3 * state, rel=0.12)
    assert target("vllm", max_draft_tokens=8).request_bytes == pytest.approx(11 * state, rel=0.12)


def test_check_counts_the_states_of_a_hybrid(tmp_path):
    keys = {"backend": "vllm", "gpu": "H100", "limits": {"max_batch_size": 32}}
    recipe = write_recipe(tmp_path, write_full_size(tmp_path / "model", "qwen3.5-27b"), {"method": "mtp"}, **keys)
    assert re.search(r"The KV caches hold 1\d\.\d full-length requests", cli("check", recipe).stdout)


def test_towers_are_never_counted_and_a_built_in_head_only_if_it_drafts(tmp_path):
    write_current(tmp_path, "qwen3.5")
    sizes = {name: tensor.size for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tower, head = (sum(n for name, n in sizes.items() if part in name) for part in ("visual.", "mtp."))
    (alone,) = footprint(tmp_path)
    target, draft = footprint(tmp_path, draft={"method": "mtp"})
    assert alone.weights == target.weights == pytest.approx(2 * (sum(sizes.values()) - tower - head), rel=0.05)
    assert target.weights + draft.weights == pytest.approx(2 * (sum(sizes.values()) - tower))
    assert (tower + head) > 0.3 * sum(sizes.values())
    assert draft.kv_per_token == target.kv_per_token  # Each has one attention layer.


def test_a_pipeline_is_planned_by_its_fullest_stage(tmp_path):
    model = write_checkpoint(tmp_path, weights=False, vocab_size=128256, **LLAMA_70B)
    layer, table = 855_638_016 * 2, 128256 * 8192 * 2
    (part,) = footprint(model, spec={"tensor_parallel": 2, "pipeline_parallel": 3, "nodes": 3})
    assert (part.gpus, part.kv_per_token) == ([0, 1], 27 * 2 * 4 * 128 * 2)  # vLLM makes stages of 27, 27 and 26.
    assert part.weights == pytest.approx((27 * layer + table) / 2)


def test_what_one_machine_cannot_hold_fits_on_two(tmp_path):
    stored = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    target = {"model": str(write_full_size(tmp_path / "model", "glm-5", **stored)), "tensor_parallel": 8}
    refusal = cli("check", write_recipe(tmp_path, target, backend="vllm", gpu="H100"), status=1).stdout
    assert re.search(r"Not even one request fits .* use more machines \(nodes", refusal)
    recipe = write_recipe(tmp_path, target | {"pipeline_parallel": 2, "nodes": 2}, backend="vllm", gpu="H100")
    assert re.search(r"GPU 7: target weights 4[45]\.\d", cli("check", recipe).stdout)


def test_an_absurd_number_of_layers_is_refused_before_they_are_listed(tmp_path):
    model = write_full_size(tmp_path / "model", "qwen3.5-35b-a3b", num_hidden_layers=10**12)
    assert "must be at most 4096" in cli("check", write_recipe(tmp_path, model, backend="vllm"), status=2).stderr


def test_the_manual_has_the_plans_figures(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/planning.md").read_text()
    rows = re.findall(r"(?m)^\| ([\w. -]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", manual)
    keys = {"limits": {"max_seq_len": 32768, "max_batch_size": 1}, "speculation": {"max_draft_tokens": 3}}
    assert len(rows) == 6
    for name, *figures in rows:
        model = write_full_size(tmp_path / name, name.lower().replace(" ", "-"))
        (ours,), (theirs,) = (footprint(model, backend, **keys) for backend in ("vllm", "llmapi"))
        planned = ours.kv_per_sequence, ours.reserved_bytes, theirs.kv_per_sequence + theirs.reserved_bytes
        assert [round(size / 2**30, 1) for size in planned] == list(map(float, figures)), name


@pytest.mark.full
@pytest.mark.skipif(not Path(vllm.PYTHON).exists(), reason="scripts/test --full installs vLLM")
def test_the_plan_is_what_vllms_own_layers_and_planner_ask_for(tmp_path):
    """GLM-5 is left out, because the plugin that runs vLLM on a CPU has no indexer."""
    length, planned, cases = 32768, {}, {}
    for name in sorted(FULL_SIZE.keys() - {"glm-5"}):
        model = write_full_size(tmp_path / name, name)
        step = 16400 if name.startswith("deepseek") else 4096  # On a CPU, their prompts must fit in one step.
        limits = {"max_seq_len": length, "max_num_tokens": step}
        (part,) = footprint(model, limits=limits, speculation={"max_draft_tokens": 3})
        planned[name] = part.kv_per_sequence + part.reserved_bytes
        if name.startswith("qwen"):  # Only its GPU kernels save a further state during a prefill.
            planned[name] -= part.request_bytes / 6
        cases[name] = {
            "model": str(model),
            "max_model_len": length,
            "max_num_batched_tokens": 2 * step,  # A GPU has two steps in flight, and a CPU has one.
            "async_scheduling": False,
            "block_size": 256 if name == "deepseek-v4-flash" else 16,  # as on a GPU
            "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
        }
    assert planned == pytest.approx(vllm.run_in_vllm(Path(__file__).with_name("vllm_cache_needs.py"), cases), rel=0.02)
