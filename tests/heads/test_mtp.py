"""Qwen3.5's own head, in process."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from heads.loading import check, head_on, plan_for
from heads.mtp import Mtp
from heads.test_server import assert_changes_no_text
from specbuild import LocalClient
from specbuild.models.checkpoint import CheckpointFiles
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.cpu.head import CpuHeadRunner
from specserve.runtime.engine.runner import Segment
from support.commands import build_repository, cli, write_recipe
from support.current_models import write_current, write_small

PROMPTS = np.random.default_rng(0).integers(0, 94, (2, 6)).tolist()


def randomized(target, folder):
    """The fixture's head mostly passes the embedding on, and has norms that change nothing."""
    head = Mtp(target, folder).requires_grad_(False)
    head.fc.weight.normal_(0, head.fc.in_features**-0.5)
    for norm in head.pre_fc_norm_embedding, head.pre_fc_norm_hidden, head.norm:
        norm.weight.normal_(0, 0.3)
    head.save()
    return head


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Its folder, its answers, and a copy from before the training."""
    folder = tmp_path_factory.mktemp("qwen") / "overfitted"
    target = write_current(folder, "qwen3.5")
    target.get_input_embeddings().weight.mul_(0.1)  # Now the layers matter more than the last token does.
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["model.language_model.embed_tokens.weight"] *= 0.1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    head, untrained = randomized(target, folder), shutil.copytree(folder, folder.with_name("random"))
    texts = [target.generate(torch.tensor([each]), max_new_tokens=44, do_sample=False)[0].tolist() for each in PROMPTS]
    head.requires_grad_().overfit([(len(PROMPTS[0]), text) for text in texts], updates=200)
    return folder, [text[len(PROMPTS[0]) :][:40] for text in texts], untrained


@pytest.mark.parametrize(("backend", "most"), [("cpu", 0.01), ("torch", 2e-4)])
def test_logits_are_those_of_transformers_layers(tmp_path, backend, most):
    reference, tokens = randomized(write_small(tmp_path / "model", "qwen3.5"), tmp_path / "model"), list(range(50, 90))
    expected = torch.stack([step[-1] for step in reference(tokens, reference.states(tokens), 3)])
    head, target = head_on(build_repository(tmp_path, tmp_path / "model", backend=backend))
    target.run([Segment(0, 0, tokens, 1)])
    segments = [Segment(1, 0, tokens[:38], 1), *(Segment(1, 38 + n, [tokens[38 + n]], 1, range(-1, n)) for n in (0, 1))]
    found = torch.stack([torch.as_tensor(head.forward([segment])[0]).flatten() for segment in segments])
    torch.testing.assert_close(found, expected, atol=most, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_overfitted_head_is_used_unasked_and_accepted_and_a_random_one_is_not(overfitted, backend, caplog):
    folder, answers, untrained = overfitted
    for model, least, most in (folder, 0.9, 1), (untrained, 0, 0.1):
        with LocalClient({"backend": backend, "target": {"model": str(model)}}) as client:
            replies = [client.generate("", input_ids=each, max_tokens=40, draft_tokens=3) for each in PROMPTS]
            assert [reply.token_ids for reply in replies] == answers
            drafted, accepted = (
                sum(getattr(each.speculation, key) for each in replies) for key in ("drafted", "accepted")
            )
            assert least * drafted <= accepted <= most * drafted > 5
            assert_changes_no_text(client)
    assert not [record for record in caplog.records if record.name.startswith("specserve")]


def test_the_head_is_left_out_where_it_is_unwanted_unfit_or_missing(tmp_path, overfitted):
    def head_of(folder, backend="cpu", **keys):
        return plan_for(None, backend, target={"model": str(folder)}, draft=None, **keys).head

    folder = shutil.copytree(overfitted[0], tmp_path / "model")
    assert head_of(folder).method == "mtp"
    assert head_of(folder, speculation={"built_in_head": False}) is head_of(folder, "vllm") is None
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    del tensors["mtp.fc.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert head_of(folder) is None
    said = " ".join(check(tmp_path, None, 0, folder, backend="cpu").split())
    assert "is not used, because it lacks the tensor fc.weight" in said
    assert "lacks the tensor fc.weight" in " ".join(
        check(tmp_path, {"method": "mtp"}, target=folder, backend="cpu").split()
    )
    write_current(tmp_path / "experts", "qwen3.5-moe")
    assert head_of(tmp_path / "experts", "torch") is None
    said = " ".join(check(tmp_path, {"method": "mtp"}, target=tmp_path / "experts").split())
    assert "the one kind of MTP that runs in process" in said
    assert "`backend: vllm` runs it" in said


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_where_headers_cannot_be_read_the_index_shows_the_head_or_the_recipe_insists(
    tmp_path, overfitted, monkeypatch, backend
):
    def has_head(draft=None):
        return bool(Manifest.read(build_repository(tmp_path, folder, draft, backend=backend)).head)

    monkeypatch.setattr(CheckpointFiles, "tensor_shapes", {})
    folder = shutil.copytree(overfitted[0], tmp_path / "model")
    assert "cannot be seen in the checkpoint" in " ".join(check(tmp_path, None, 0, folder, backend=backend).split())
    assert (has_head(), has_head({"method": "mtp"})) == (False, True)
    shard = (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert has_head()


def test_catching_up_on_a_long_prompt_runs_the_lm_head_once(tmp_path, overfitted, monkeypatch):
    rows, run = [], CpuHeadRunner._pass
    monkeypatch.setattr(
        CpuHeadRunner,
        "_pass",
        lambda self, given, **arrays: rows.append(given[0].logit_rows) or run(self, given, **arrays),
    )
    with LocalClient(build_repository(tmp_path, overfitted[0])) as client:
        rows.clear()
        client.generate("", input_ids=PROMPTS[0] * 200, max_tokens=3, draft_tokens=1)
    assert sum(rows) == 1 < 4 < len(rows)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_repository_has_the_implied_head_if_its_engine_is_given(tmp_path, overfitted, backend):
    recipe, engines = write_recipe(tmp_path, overfitted[0], backend=backend), tmp_path / "engines"
    cli("engines", recipe, "--out", engines)
    for draft in [], ["--draft-engine", engines / "draft"]:
        cli("repo", recipe, "--out", tmp_path / "repo", "--target-engine", engines / "target", *draft)
        assert bool(json.loads((tmp_path / "repo/manifest.json").read_text())["head"]) == bool(draft)
