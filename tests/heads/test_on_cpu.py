"""EAGLE-3 on the cpu engine, against the logits that `speculators` computed for the same weights."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from heads import layouts
from heads.loading import OVERFIT, RANDOM, TARGET, TARGET_LAYERS, changed, check, head_on
from heads.test_logits import Payload, drafted_part
from heads.test_server import assert_changes_no_text, assert_recites
from specbuild import LocalClient
from specserve import Client
from specserve.runtime.engine.runner import Segment
from support.commands import build_repository, cli, serving, write_recipe

ODD_SIZES = {"eagle3-narrow": 8, "eagle3-norm-before-fc": 12}
EAGLES = [case for case in RANDOM if case.startswith("eagle3") and case not in ODD_SIZES]


def rows(head, target, tokens):
    """A chain of two nodes, each of which has a wrong sibling before it, and another sequence beside it."""
    target.run([Segment(0, 0, tokens, 1, pages=[5, 2])])
    known, where = len(tokens) - 2, {"target_pages": [5, 2]}
    head.forward([Segment(1, 0, tokens[:7], 0, **where)])
    found = head.forward([Segment(0, 0, tokens[:19], 0, **where), Segment(1, 7, tokens[7:known], 1, **where)])[1:]
    for level, parents in enumerate(([-1, -1], [-1, -1, 0, 1])):
        found += head.forward([Segment(1, known + 2 * level, [9, tokens[known + level]], 1, parents)])
    return torch.tensor(np.concatenate(found))


@pytest.mark.parametrize("case", EAGLES)
def test_logits_are_those_of_speculators(tmp_path, case):
    expected = load_file(RANDOM[case] / "expected.safetensors")
    ours = rows(*head_on(build_repository(tmp_path, TARGET, RANDOM[case])), expected["tokens"].tolist())
    torch.testing.assert_close(drafted_part(RANDOM[case], ours), expected["logits"], atol=0.008, rtol=0)  # float16 KV
    assert (ours > -1000).sum(dim=1).unique().tolist() == [expected["logits"].shape[1]]


@pytest.mark.parametrize(("case", "size"), ODD_SIZES.items())
def test_a_head_size_that_the_kernels_lack_is_left_to_torch(tmp_path, case, size):
    said = " ".join(check(tmp_path, RANDOM[case], backend="cpu").split())
    assert f"has head_dim = {size} (not a multiple of 16)" in said
    assert "`backend: torch`" in said


def test_a_trimmed_head_takes_the_tables_that_it_lacks_from_the_target(tmp_path):
    head, target = changed(RANDOM["eagle3-plain"], tmp_path / "head"), load_file(TARGET / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(head / "model.safetensors").items()}
    tables = {
        "lm_head.weight": target["lm_head.weight"][tensors["t2d"]],
        "embed_tokens.weight": target["model.embed_tokens.weight"],
    }
    found = []
    for stored in tensors | tables, {name: each for name, each in tensors.items() if name not in tables}:
        save_file(stored, head / "model.safetensors")
        found.append(rows(*head_on(build_repository(tmp_path, TARGET, head)), list(range(20))))
    assert torch.equal(*found)


@pytest.mark.slow
def test_an_overfitted_head_has_its_drafts_accepted_and_changes_no_text(tmp_path):
    repository = build_repository(tmp_path, TARGET, OVERFIT / "eagle3", limits={"max_batch_size": 6})
    with serving(shutil.move(repository, tmp_path / "moved")) as server, Client(server.url) as client:
        assert assert_recites(client, draft_tokens=3) > 0.65
        assert assert_recites(client, draft_tokens=3) > 0.65  # The prompts' hidden states now come from the cache.
        assert_changes_no_text(client)
        assert "goes on without it" not in server.stderr


def test_a_pickled_head_is_accepted_as_often_and_runs_no_code(tmp_path, monkeypatch):
    head = layouts.original_eagle3(OVERFIT / "eagle3-plain", tmp_path / "head", TARGET_LAYERS, pickle=True)
    with LocalClient(build_repository(tmp_path, TARGET, head, limits={"max_num_tokens": 5})) as client:
        assert assert_recites(client, draft_tokens=3) > 0.65
    tensors, recipe = torch.load(head / "pytorch_model.bin"), write_recipe(tmp_path, TARGET, head)
    for change, said in (
        ({"extra": Payload(tmp_path / "ran")}, "holds more than tensors"),
        ({"fc.weight": torch.zeros(32, 160)}, "fc.weight in the shape [32, 160]"),
        ({"d2t": tensors["d2t"] * 0 + 1000}, "the target's id minus the head's"),
    ):
        torch.save(tensors | change, head / "pytorch_model.bin")
        assert said in " ".join(cli("build", recipe, "--out", tmp_path / "other", status=2).output.split())
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(
        "specbuild.backends.cpu.heads.find_spec", lambda name: name != "torch" and importlib.util.find_spec(name)
    )
    assert "Install torch for the build" in " ".join(check(tmp_path, head, backend="cpu").split())


def test_beside_a_quantized_target_a_head_is_int8_unless_the_recipe_says_none(tmp_path):
    target, found = {"model": str(TARGET), "quantization": "int8"}, {}
    for asked in None, "none":
        repository = build_repository(tmp_path, target, {"model": str(RANDOM["eagle3-plain"]), "quantization": asked})
        stored = json.loads((repository / "tiny/1/head/engine.json").read_text())["quantization"]
        found[stored] = drafted_part(RANDOM["eagle3-plain"], rows(*head_on(repository), list(range(20))))
    assert 0 < (found["int8"] - found["none"]).std() < 0.05 * found["none"].std()


def test_a_head_is_adopted_from_its_own_engine_and_not_from_its_checkpoint(tmp_path):
    recipe, engines = write_recipe(tmp_path, TARGET, OVERFIT / "eagle3"), tmp_path / "engines"
    cli("engines", recipe, "--out", engines)
    adopt = ["repo", recipe, "--out", tmp_path / "repo", "--target-engine", engines / "target", "--draft-engine"]
    for wrong in OVERFIT / "eagle3", engines / "target":
        assert "does not hold" in cli(*adopt, wrong, status=2).output
    cli(*adopt, engines / "draft")
    with LocalClient(tmp_path / "repo") as client:
        assert assert_recites(client, draft_tokens=3) > 0.65
