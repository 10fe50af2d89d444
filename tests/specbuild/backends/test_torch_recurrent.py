"""What `check` says and plans for a model with recurrent layers on the torch backend."""

import json

import pytest

from specbuild.backends.torch.support import RECURRENT_FAMILIES
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve.runtime.backends.torch.checkpoint import ModelError
from support.current_models import CURRENT
from support.recurrent_models import COMMONEST, OTHERS, write_recurrent
from support.transformers_models import load


def build_of(folder, **keys):
    model = {"model": str(folder), "dtype": "float32", **keys}
    speculation, limits = {"max_draft_tokens": 4}, {"max_seq_len": 128}
    return Build(parse_recipe({"backend": "torch", "target": model, "speculation": speculation, "limits": limits}))


def errors(folder, **keys):
    findings = build_of(folder, **keys).builder.check(building=False)
    return " ".join(f"{each.message} {each.fix}" for each in findings if each.level == "error")


def test_every_family_that_passes_has_a_checkpoint_in_the_tests():
    configs = [CURRENT[family].config for family in COMMONEST]
    assert {*OTHERS, *(config.get("text_config", config)["model_type"] for config in configs)} == RECURRENT_FAMILIES


@pytest.mark.parametrize("family", ["qwen3.5", *(pytest.param(each, marks=pytest.mark.full) for each in OTHERS)])
def test_the_plan_counts_the_states_that_the_runner_keeps(tmp_path, family):
    write_recurrent(tmp_path, family)
    part, runner = build_of(tmp_path).builder.footprint()[0], load(tmp_path)
    layers = len({layer for layer, _ in runner._states._held[0].inputs})
    assert part.request_bytes == pytest.approx(runner.state_bytes * (5 + 9 / layers))
    assert part.kv_per_token == runner.kv_bytes_per_token


def test_compile_is_refused(tmp_path):
    write_recurrent(tmp_path, "lfm2")
    assert not errors(tmp_path)
    assert "recurrent layers of the target" in errors(tmp_path, compile=True)


@pytest.mark.parametrize("installed", ["4.57.3", "5.9.0", "5.26.0.dev0"])
def test_an_older_transformers_is_named_by_check_and_by_the_runner(tmp_path, monkeypatch, installed):
    write_recurrent(tmp_path, "lfm2")
    monkeypatch.setattr("specserve.runtime.backends.torch.version", lambda _: installed)
    reason = f"takes transformers 5.27 or later, and this is {installed}"
    assert reason in errors(tmp_path)
    with pytest.raises(ModelError, match=reason):
        load(tmp_path)


def test_only_transformers_own_class_is_offered_for_a_checkpoint_with_code(tmp_path):
    write_recurrent(tmp_path, "nemotron-3")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for keys in ({}, {"trust_remote_code": True}):
        assert "target.trust_remote_code to false" in errors(tmp_path, **keys)
    assert not errors(tmp_path, trust_remote_code=False)
