"""`specserve tune`."""

import json

import pytest

from specbuild.models.memory import MemoryPlan
from specbuild.recipe.advice import SMALL_DRAFT
from specbuild.tuning import traces
from specserve import Client
from specserve.bench.prompts import choose_prompts
from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import build_repository, cli, serving, write_recipe
from support.scripted import ScriptedRunner, chaotic, request

SMALL = ["--limit", 3, "--max-tokens", 24]
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def tune(*arguments, status=0):
    return json.loads(cli("tune", *arguments, "--json", status=status).stdout)


@pytest.mark.parametrize(
    ("acceptance", "length", "expected"),
    [(0.6, 2, 1.96), (0.7, 3, 2.53), (0.8, 2, 2.44), (0.8, 5, 3.69), (0.9, 2, 2.71), (0.9, 10, 6.86)],
)
def test_table_1_of_leviathan_et_al(acceptance, length, expected):
    report = tune("--acceptance", acceptance, "--cost-ratio", 0, "--draft-tokens", length)
    assert round(report["drafts"][0]["speedup"], 2) == expected


def test_a_dear_draft_that_is_right_half_the_time_is_a_loss():
    output = cli("tune", "--acceptance", 0.5, "--cost-ratio", 0.4, "--draft-tokens", 5, status=1).stdout
    assert "0.66x" in output
    assert "no draft model will pay" in output


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_the_replay_predicts_the_very_rounds_that_a_server_takes(tmp_path, tiny_target, tiny_draft, temperature):
    repository = build_repository(tmp_path, tiny_target, tiny_draft)
    report = tune(tmp_path / "recipe.yaml", *SMALL, "--cost-ratio", 0.05, "--temperature", temperature)
    with serving(repository) as server, Client(server.url) as client:
        for row in report["drafts"][0]["lengths"][:4]:
            options = {"max_tokens": 24, "temperature": temperature, "draft_tokens": row["length"]}
            streams = [
                list(client.stream(p.messages, seed=n, **options)) for n, p in enumerate(choose_prompts(None, 3))
            ]
            assert row["tokens_per_round"] == pytest.approx(report["settings"]["tokens"] / sum(map(len, streams)))


def test_trees_are_predicted_for_the_backend_that_has_them_and_follow_the_costs(tmp_path, tiny_target, tiny_draft):
    recipe = write_recipe(tmp_path, tiny_target, tiny_draft)
    costs = ["--target-ms", 100, "--draft-ms", 2, "--verify-ms"]
    cheap, dear = (tune(recipe, *SMALL, *costs, each)["drafts"][0] for each in (1, 25))
    assert cheap["trees"]["speedup_range"][0] <= cheap["trees"]["speedup"] > cheap["speedup"]
    assert cheap["trees"]["nodes_per_round"] > 8 > 4 > dear["trees"]["nodes_per_round"]
    assert "With trees" in cli("tune", recipe, *SMALL, *costs, 1).stdout
    write_recipe(tmp_path, tiny_target, tiny_draft, backend="tensorrt")
    assert tune(recipe, *SMALL, *costs, 1)["drafts"][0]["trees"] is None


def test_it_chooses_between_drafts_and_says_no_to_random_weights(tmp_path, tiny_target, tiny_draft):
    useless = write_checkpoint(tmp_path / "random", seed=5)
    recipe, costs = write_recipe(tmp_path, tiny_target, useless), ["--target-ms", 10, "--draft-ms", 1]
    refused = cli("tune", recipe, *SMALL, *costs, status=1).stdout
    assert "no draft model will pay" in refused
    assert "Prompt lookup alone would" in refused
    report = tune(recipe, *SMALL, *costs, "--draft", tiny_draft, "--plot", tmp_path / "plot.png")
    assert report["verdict"]["best_draft"] == str(tiny_draft)
    assert report["drafts"][0]["acceptance"] < 0.1 < 0.4 < report["drafts"][1]["acceptance"]
    low, high = report["drafts"][1]["speedup_range"]
    assert low <= report["drafts"][1]["speedup"] <= high
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_draft_gets_no_credit_for_what_lookup_gains_under_the_policy(tmp_path, tiny_target):
    target = {"model": str(tiny_target), "quantization": "int8"}
    recipe = write_recipe(tmp_path, target, write_checkpoint(tmp_path / "random", seed=5))
    report = tune(
        recipe, "--limit", 3, "--max-tokens", 96, "--target-ms", 10, "--draft-ms", 10, "--verify-ms", 0, status=1
    )
    assert report["drafts"][0]["trees"]["speedup"] == pytest.approx(report["lookup"]["speedup"], rel=0.02)
    assert report["lookup"]["speedup"] > 1.5


def test_prompts_are_rendered_with_the_recipes_template_and_variables(tmp_path, tiny_target):
    chat = {"template": "{{ 'x' * length }}", "template_kwargs": {"length": 100}}
    recipe = write_recipe(tmp_path, tiny_target, chat=chat, limits={"max_seq_len": 64})
    assert "messages has 100 tokens" in cli("tune", recipe, *SMALL, "--cost-ratio", 0.05, status=2).stderr


def test_costs_are_measured_here_by_default(tmp_path, tiny_target):
    """A draft as dear as its target, and never right, cannot pay on any machine."""
    recipe = write_recipe(tmp_path, tiny_target, write_checkpoint(tmp_path / "random", seed=5))
    report = tune(recipe, *SMALL, status=1)
    assert (report["costs"]["source"], report["settings"]["engine"]) == ("measured", "cpu")
    assert report["drafts"][0]["draft_ms"] > 0


def test_a_gpus_costs_are_estimated_and_labelled(tmp_path):
    target, draft = (
        write_checkpoint(tmp_path / n, weights=False, **size) for n, size in (("t", LLAMA_70B), ("d", LLAMA_1B))
    )
    recipe = write_recipe(tmp_path, {"model": str(target), "tensor_parallel": 4}, draft, backend="tensorrt")
    arguments = [recipe, "--acceptance", 0.75, "--gpu", "H100"]
    (row,) = tune(*arguments)["drafts"]
    assert row["target_ms"] > 1000 * 137e9 / (4 * 3350e9)  # no faster than its weights can be read
    assert 1.3 < row["speedup"] < (1 - 0.75 ** (row["best_length"] + 1)) / (1 - 0.75)
    assert row["loads"][-1]["speedup"] < row["loads"][0]["speedup"]
    eager = write_recipe(tmp_path / "eager", target, draft, backend="torch")
    assert tune(eager, *arguments[1:])["drafts"][0]["draft_ms"] > 3 * row["draft_ms"]
    assert "ESTIMATE" in cli("tune", *arguments).stdout


def test_a_large_target_is_pointed_to_a_small_draft_of_another_family_where_one_can_run(tmp_path):
    target, draft = (
        write_checkpoint(tmp_path / n, weights=False, **size) for n, size in (("t", LLAMA_70B), ("d", LLAMA_1B))
    )
    for backend, is_offered in (("cpu", True), ("vllm", False)):
        recipe = write_recipe(tmp_path, target, draft, backend=backend)
        advice = tune(recipe, "--acceptance", 0.1, "--cost-ratio", 0.5, status=1)["advice"]
        assert any(f"--draft {SMALL_DRAFT}" in each for each in advice) == is_offered
    for name, is_offered in (("org/model-3B", True), ("org/model-360M", False)):
        assert (SMALL_DRAFT in cli("init", "--target", name, "--backend", "cpu", "--out", "-").stdout) == is_offered


def test_a_gpu_recipe_is_replayed_here_and_needs_a_gpu_to_price_it(tmp_path, tiny_target, tiny_draft):
    recipe = write_recipe(tmp_path, {"model": str(tiny_target), "dtype": "bfloat16"}, tiny_draft, backend="tensorrt")
    assert "--gpu H100" in cli("tune", recipe, *SMALL, status=2).stderr
    assert tune(recipe, *SMALL, "--cost-ratio", 0.05)["settings"]["engine"] == "cpu"


def test_bad_arguments_are_explained(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target)
    assert "Cannot read the prompts" in cli("tune", recipe, "--prompts", tmp_path / "absent.txt", status=2).stderr
    assert "need --target-ms" in cli("tune", recipe, "--draft-ms", 1, status=2).stderr
    assert "not a finite number" in cli("tune", "--acceptance", "nan", "--cost-ratio", 0, status=2).stderr


def test_a_kv_cache_too_small_for_the_timed_batch_is_explained(tmp_path, tiny_target, monkeypatch):
    monkeypatch.setattr("specbuild.backends.torch.builder.TorchBuilder._memory", MemoryPlan({"target": 3 * 512}, []))
    recipe = write_recipe(tmp_path, tiny_target, backend="torch", limits={"max_seq_len": 512, "max_batch_size": 8})
    output = cli("tune", recipe, *SMALL, status=2).output
    assert "has no room for that many on this GPU. Lower max_seq_len, which is 512" in " ".join(output.split())


def test_a_trace_shows_a_draft_only_as_much_of_the_prompt_as_a_server_does():
    draft = ScriptedRunner(lambda tokens: chaotic(0)(tokens[-1:]), max_seq_len=999)
    asked = request([1, 2, 3] * 100, max_tokens=20, temperature=1, seed=5)
    sampled, before = traces.answer(draft, asked), draft.tokens_computed
    draft.draft_context = 100
    assert traces.trace_model(draft, sampled, shares_noise=True).right[0] == 20
    assert draft.tokens_computed - before == 100 + 19
