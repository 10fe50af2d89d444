"""`tune` for vLLM and the current families, and what it advises when nothing pays."""

import json
import re

import pytest

from heads import layouts
from heads.loading import RANDOM, TARGET, TARGET_LAYERS
from specbuild.models.plan import make_plan
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from specbuild.tuning.costs import estimated_costs
from specserve.machine.gpu_catalog import gpu_named
from specserve.runtime.engine.blocks import BlockManager
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe
from support.current_models import write_assistant, write_current, write_small
from support.full_size_configs import write_full_size

SMALL = ["--limit", 2, "--max-tokens", 12]
H100_BYTES_PER_SECOND = 0.75 * 3350e9


def tune(*arguments, status=0):
    return json.loads(cli("tune", *arguments, "--json", status=status).stdout)


def costs(tmp_path, name, context, draft=None, **target):
    target["model"] = str(write_full_size(tmp_path / name, name))
    plan = make_plan(load_recipe(write_recipe(tmp_path, target, draft, backend="vllm")), Cache())
    return estimated_costs(plan, plan.head, gpu_named("H100"), context)[0]


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("gemma-4-31b", 1, 20_000 * 10 * 8192 + 1024 * 50 * 16384),  # Fifty layers read only their window.
        ("deepseek-v3", 8, 20_000 * 61 * 1152),  # Every rank reads the whole latent cache.
        ("qwen3.5-27b", 2, (20_000 * 16 * 4096 + 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)) / 2),
    ],
)
def test_a_request_costs_the_cache_that_its_layers_read(tmp_path, name, ranks, expected):
    step = costs(tmp_path, name, 20_000, tensor_parallel=ranks).target
    assert step.per_request * H100_BYTES_PER_SECOND == pytest.approx(expected)


def test_a_built_in_head_costs_one_layer_and_the_targets_lm_head(tmp_path):
    found = costs(tmp_path, "qwen3.5-27b", 500, {"method": "mtp"})
    parameters = 248320 * 5120 + 5120 * (3 * 24 * 256 + 2 * 4 * 256 + 3 * 17408)
    assert found.draft() == pytest.approx(2 * parameters / H100_BYTES_PER_SECOND + 40e-6, rel=0.01)


@pytest.mark.parametrize("kind", ["assistant", "dspark"])
def test_what_cannot_be_replayed_is_refused_with_a_way_that_works(tmp_path, kind):
    target, draft = tmp_path / "target", tmp_path / "head"
    if kind == "dspark":
        target, draft = TARGET, layouts.dspark(RANDOM["dflash-plain"], draft, "deepspec", TARGET_LAYERS)
    else:
        write_current(target, "gemma-4")
        write_assistant(draft)
    recipe = write_recipe(tmp_path, target, draft, backend="vllm", gpu="H100")
    refusal = cli("tune", recipe, *SMALL, status=2).stderr
    assert re.search(r"neither runs the (target|\w+ head) .*`specserve bench`, or pass --acceptance", refusal)
    for costs in ([], ["--cost-ratio", 0.5]):
        (row,) = tune(recipe, "--acceptance", 0.01, *costs, status=1)["drafts"]
        assert row["draft_ms"] > 0
        assert bool(row["block_tokens"]) == (kind == "dspark")


def test_a_recurrent_target_and_its_own_head_are_timed_without_a_prefill_for_each_pass(tmp_path, monkeypatch):
    lost = []
    monkeypatch.setattr(BlockManager, "lose_state", lambda *arguments: lost.append(arguments))
    monkeypatch.setattr("specbuild.tuning.tuner.verdict", lambda *_: {"pays": True, "best_draft": None})
    write_small(tmp_path / "target", "qwen3.5")
    report = tune(write_recipe(tmp_path, tmp_path / "target"), "--limit", 1, "--max-tokens", 8, "--draft-tokens", 3)
    (row,) = report["drafts"]
    assert (row["method"], report["costs"]["source"], lost) == ("mtp", "measured", [])
    assert row["trees"]["tokens_per_round"] >= 1


def test_a_vllm_recipe_is_replayed_here_without_its_nodes_and_engine_args(tmp_path, tiny_target, tiny_draft):
    target = {"model": str(tiny_target), "tensor_parallel": 2, "nodes": 2}
    recipe = write_recipe(tmp_path, target, tiny_draft, backend="vllm", engine_args={"enforce_eager": True})
    report = tune(recipe, *SMALL, "--cost-ratio", 0.05)
    assert (report["settings"]["engine"], report["advice"]) == ("cpu", [])
    assert report["verdict"]["max_draft_tokens"] == report["drafts"][0]["best_length"]  # vLLM's length is fixed.


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--acceptance 0.3 --cost-ratio 0.4", "needs an acceptance rate of about 54%, and it has 30%"),
        ("--acceptance 0.9 --cost-ratio 0.9", "takes 90% of the target's step"),
        ("--acceptance 0.9 --target-ms 10 --draft-ms 1 --verify-ms 8", "adds 80% to the target's step"),
    ],
)
def test_it_says_why_the_best_draft_does_not_pay(flags, advice):
    assert advice in " ".join(cli("tune", *flags.split(), status=1).stdout.split())


def test_the_acceptance_rate_that_it_asks_for_is_where_a_draft_begins_to_pay():
    tune("--acceptance", 0.53, "--cost-ratio", 0.4, status=1)
    assert tune("--acceptance", 0.55, "--cost-ratio", 0.4)["advice"] == []


def test_it_names_the_heads_that_were_not_tried_and_last_of_all_plain_decoding(tmp_path, tiny_target):
    useless = write_checkpoint(tmp_path / "random", seed=5)
    dear = ["--target-ms", 10, "--draft-ms", 1, "--verify-ms", 10]
    recipe = write_recipe(tmp_path, tiny_target, useless, backend="vllm")
    _, head, plain = tune(recipe, *SMALL, *dear, status=1)["advice"]
    assert "pass it as --draft." in head
    assert "speculation.prompt_lookup: false" in plain
    (head,) = tune(write_recipe(tmp_path, tiny_target), *SMALL, *dear, status=1)["advice"]
    assert "pass it as --draft." in head
    write_current(tmp_path / "qwen", "qwen3.5")
    recipe = write_recipe(tmp_path, tmp_path / "qwen", useless, backend="vllm")
    assert "`draft: {method: mtp}`" in tune(recipe, "--acceptance", 0.1, "--cost-ratio", 0.5, status=1)["advice"][-1]
