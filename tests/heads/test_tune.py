"""`specserve tune` with heads."""

import json

import pytest

from heads.loading import ANSWERS, FIXTURES, OVERFIT, RANDOM, TARGET
from specbuild import LocalClient
from support.commands import cli, write_recipe

PROMPTS = json.loads((FIXTURES / "prompts.json").read_text())[:2]
PAYS = {"pays": True, "best_draft": str(OVERFIT / "dflash"), "max_draft_tokens": 3}


def tune(tmp_path, draft, *arguments, status=0, **keys):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(
        "".join(json.dumps({"messages": [{"role": "user", "content": prompt}]}) + "\n" for prompt in PROMPTS)
    )
    recipe = write_recipe(tmp_path, TARGET, draft, **{"backend": "torch", **keys})
    return cli("tune", recipe, "--prompts", prompts, "--max-tokens", 24, *arguments, status=status)


def test_heads_of_both_kinds_are_ranked_beside_a_draft_model_and_their_rounds_are_a_servers(tmp_path):
    names = [str(each) for each in (TARGET, OVERFIT / "eagle3", OVERFIT / "dflash", RANDOM["eagle3-fc-norm"])]
    arguments = [*(word for name in names[1:] for word in ("--draft", name)), "--target-ms", 10, "--draft-ms", 3]
    report = json.loads(tune(tmp_path, {"model": names[0], "dtype": "float32"}, *arguments, "--json").stdout)
    rows = {row["name"]: row for row in report["drafts"]}
    assert [rows[name]["method"] for name in names] == ["model", "eagle3", "dflash", "eagle3"]
    assert [rows[name]["acceptance"] > 0.9 for name in names] == [True, True, True, False]
    # At the same price for a step, the head that takes one step for a whole block wins.
    assert report["verdict"]["best_draft"] == names[2]
    assert report["verdict"]["max_draft_tokens"] == rows[names[2]]["block_tokens"]

    for name in names[1:3]:
        models = {"target": {"model": str(TARGET)}, "draft": {"model": name}}
        with LocalClient(
            {"backend": "torch", "speculation": {"prompt_lookup": False, "max_draft_tokens": 6}, **models}
        ) as client:
            for row in rows[name]["lengths"][1:6:2]:
                options = {"max_tokens": 24, "draft_tokens": row["length"]}
                streams = [list(client.stream("", input_ids=each["prompt"], **options)) for each in ANSWERS[:2]]
                assert row["tokens_per_round"] == pytest.approx(48 / sum(map(len, streams)))


def test_a_heads_trees_are_replayed_on_the_targets_own_states(tmp_path):
    costs = ["--target-ms", 10, "--draft-ms", 0.5, "--verify-ms", 0.1]
    arguments = ["--draft", RANDOM["eagle3-fc-norm"], *costs, "--json"]
    keys = {"backend": "cpu", "speculation": {"prompt_lookup": False}}
    fitted, random = json.loads(tune(tmp_path, OVERFIT / "eagle3", *arguments, **keys).stdout)["drafts"]
    assert fitted["trees"]["tokens_per_round"] > 2.5
    assert random["trees"]["tokens_per_round"] < 1.3


def test_a_heads_costs_are_measured_here_or_estimated_for_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("specbuild.tuning.tuner.verdict", lambda *_: PAYS)  # It would depend on this machine's speed.
    arguments = ["--draft", OVERFIT / "dflash", "--draft-tokens", 3, "--max-tokens", 8]
    for costs, keys in (("measured on this machine", {}), ("ESTIMATE", {"gpu": "H100"})):
        result = tune(tmp_path, OVERFIT / "eagle3", *arguments, **keys)
        assert all(words in " ".join(result.stdout.split()) for words in (costs, "(EAGLE-3)", "(DFlash)"))


def test_a_recipe_for_engines_is_compared_with_a_head_on_the_backend_that_tune_advises(tmp_path):
    arguments = ["--backend", "llmapi", "--draft", OVERFIT / "eagle3-plain", "--acceptance", 0.9, "--cost-ratio", 0.1]
    recipe = write_recipe(tmp_path, TARGET, TARGET, backend="tensorrt")
    report = json.loads(cli("tune", recipe, *arguments, "--json").stdout)
    assert ([row["name"] for row in report["drafts"]], report["advice"]) == ([str(TARGET), str(arguments[3])], [])


def test_a_head_is_refused_where_it_could_not_be_served_or_replayed(tmp_path):
    head = OVERFIT / "dflash"
    assert "`backend: torch` runs it" in tune(tmp_path, None, "--draft", head, backend="cpu", status=2).output
    assert "--engine is cpu" in tune(tmp_path, head, "--engine", "cpu", status=2).output


def test_heads_are_ranked_for_llmapi_too(tmp_path):
    recipe = write_recipe(tmp_path, TARGET, OVERFIT / "eagle3-plain", backend="llmapi", gpu="H100")
    arguments = ["--limit", 1, "--max-tokens", 4, "--json"]
    report = json.loads(cli("tune", recipe, *arguments, status=1).stdout)
    assert (report["settings"]["engine"], report["costs"]["source"]) == ("cpu", "estimated")
    assert [row["method"] for row in report["drafts"]] == ["eagle3"]
