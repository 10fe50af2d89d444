"""Calibration: what it reads, what it gains, what it reports, and when it is done again."""

import json
import shutil
from datetime import datetime

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from compatibility.pins.reports import report
from specbuild.backends.cpu import quantize as rounding
from specbuild.backends.cpu.calibration import Observations
from specbuild.backends.cpu.texts import texts_for
from specbuild.errors import RecipeError
from specbuild.pipeline import Build
from specbuild.recipe import load_recipe, parse_recipe
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from specserve.runtime.text.chat import template
from support.bridges import tokenizer_named, write_named_checkpoint
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe


def build_of(model, chat=None, **keys):
    target = {"model": str(model), "quantization": "int4", **keys}
    return Build(parse_recipe({"backend": "cpu", "target": target, "chat": chat or {}}))


def decoded_texts(model, **keys):
    plan = build_of(model, **keys).plan
    texts, decode = texts_for(plan.target, plan.chat), plan.target.checkpoint.tokenizer.backend.decode
    return list(map(decode, texts.calibration)), list(map(decode, texts.held_out))


def engine_of(model, **keys):
    build = build_of(model, **keys)
    return build.builder.engine(build.plan.target)


def product(parts, inputs):
    """With the engine's arithmetic, apart from the rounding of the activations."""
    weights, size = parts[""].astype(np.float32), rounding.block_size(inputs.shape[1])
    if ".steps" in parts:
        packed = parts[""].reshape(-1, 16, weights.shape[1])
        levels = np.concatenate([packed & 15, packed >> 4], axis=1) - 8.0
        weights = (levels * parts[".steps"][:, None]).reshape(-1, weights.shape[1])[: inputs.shape[1]]
    rotated = ((inputs * parts[".balance"]).reshape(-1, size) @ rounding.rotation(size)).reshape(inputs.shape)
    return rotated @ weights * parts[".scales"]


@pytest.mark.parametrize("int4", [False, True])
@pytest.mark.parametrize(("kind", "width"), [("huge channels", 256), ("correlated", 256), ("correlated", 2208)])
def test_it_lowers_the_error_on_inputs_that_it_has_not_seen(kind, width, int4):
    random = np.random.default_rng(0)
    weights, inputs = random.standard_normal((width, 48), np.float32), random.standard_normal((900, width), np.float32)
    if kind == "huge channels":
        inputs[:, ::50] *= 40
    else:
        inputs += random.standard_normal((900, 8), np.float32) @ random.standard_normal((8, width), np.float32)
    seen, unseen = inputs[:600], inputs[600:]
    calibrated, blind = (rounding.quantize(weights.copy(), each, int4) for each in (seen.copy(), np.zeros_like(seen)))
    errors = [np.mean((product(parts, unseen) - unseen @ weights) ** 2) for parts in (calibrated, blind)]
    assert errors[0] < errors[1] / 3
    assert errors[1] < (0.01 if int4 else 0.0005) * np.mean((unseen @ weights) ** 2)


@pytest.mark.parametrize("int4", [False, True])
def test_idle_channels_and_empty_weights_are_still_computed(int4):
    random = np.random.default_rng(0)
    weights, inputs = random.standard_normal((128, 40), np.float32), random.standard_normal((200, 128), np.float32)
    weights[:, 3] = weights[7] = 0
    found = product(rounding.quantize(weights.copy(), inputs * (np.arange(128) > 9), int4), inputs)
    assert not found[:, 3].any()
    assert np.mean((found - inputs @ weights) ** 2) < 0.03 * np.mean((inputs @ weights) ** 2)
    assert not product(rounding.quantize(np.zeros_like(weights), inputs.copy(), int4), inputs).any()


def test_the_first_token_is_computed_more_exactly_than_the_others(tmp_path):
    """In one layer of a real model, the first token has channels that no other token uses."""
    random = np.random.default_rng(0)
    weights, inputs = random.standard_normal((512, 64), np.float32), random.standard_normal((3000, 512), np.float32)
    inputs[:, 5], inputs[0, 5] = 0, 4000
    (observations := Observations(tmp_path)).add("down", inputs)
    parts = rounding.quantize(weights.copy(), observations.read("down", 512), int4=True)
    exact = inputs @ weights
    errors = np.sum((product(parts, inputs) - exact) ** 2, axis=1) / np.sum(exact**2, axis=1)
    assert errors[0] < errors[1:].mean() / 20


def test_the_observed_inputs_are_those_of_transformers(tiny_target, tiny_repository):
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(tiny_target, dtype=torch.float32), {}
    first = model.model.layers[0]
    modules = {"qkv": first.self_attn.q_proj, "output": first.self_attn.o_proj, "down": first.mlp.down_proj}
    for name, module in modules.items():
        module.register_forward_pre_hook(lambda _, given, name=name: expected.update({name: given[0][0].detach()}))
    model(torch.arange(40)[None])
    runner = CpuRunner(tiny_repository / "tiny/1/target", 64, 1)
    with runner.observing(40) as inputs:
        runner.forward([Segment(0, 0, range(40), 3)])
    for name, rows in expected.items():
        np.testing.assert_allclose(inputs[f"layers.0.{name}"], rows, atol=0.02 * float(rows.std()), rtol=0.01)
    assert inputs["head"].any(axis=1).tolist() == [True] * 3 + [False] * 37


def test_a_build_shows_its_progress_and_reports_the_distance_also_from_the_cache(tmp_path, tiny_target, cache_folder):
    found = {}
    for quantization in ("none", "int8", "int4"):
        recipe = write_recipe(tmp_path, {"model": str(tiny_target), "quantization": quantization})
        first, again = (cli("build", recipe, "--out", tmp_path / "repo").stderr for _ in range(2))
        assert ("Calibrating the target" in first) == ("KL divergence" in again) == (quantization != "none")
        assert "Calibrating" not in again
        found[quantization] = report(["build", recipe, "--out", tmp_path / "repo"])["engines"]["target"].get("fidelity")
    assert found["none"] is None
    assert 0 < 5 * found["int8"]["kl_divergence"] < found["int4"]["kl_divergence"] < 1
    assert found["int4"]["same_first_choice"] < found["int8"]["same_first_choice"] <= 1
    assert {entry["kind"] for entry in report(["cache", "list"])["entries"]} == {"cpu engine", "cpu kernels"}


def test_the_cache_key_follows_the_texts_and_not_their_file(tmp_path, tiny_target):
    (one := tmp_path / "one.txt").write_text("What is rain?\nWhat is snow?\n")
    (same := tmp_path / "same.jsonl").write_text('{"prompt": "What is rain?"}\n{"prompt": "What is snow?"}\n')
    built_in, own = engine_of(tiny_target), engine_of(tiny_target, calibration=str(one))
    assert engine_of(tiny_target, calibration=str(same)).key == own.key != built_in.key
    assert own.files["weights.bin"] != built_in.files["weights.bin"]
    one.write_text("What is hail?")
    assert engine_of(tiny_target, calibration=str(one)).key not in (own.key, built_in.key)


def test_an_engine_is_the_same_on_another_day_and_with_other_threads(tmp_path, tiny_target, monkeypatch):
    (dated := tmp_path / "dated.jinja").write_text("{{ strftime_now('%c %f') }} {{ messages[-1].content }}:")
    assert datetime.now().strftime("%Y") in template.ChatTemplate(dated.read_text(), {}).render([{"content": ""}])
    engines = []
    for threads in "13":
        monkeypatch.setenv("SPECSERVE_THREADS", threads)
        monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / threads))
        engines.append(engine_of(tiny_target, chat={"template": str(dated)}))
    assert (engines[0].key, engines[0].files) == (engines[1].key, engines[1].files)


def test_the_built_in_prompts_have_many_scripts_and_none_is_in_both_sets(tiny_target):
    calibration, held_out = decoded_texts(tiny_target)
    assert len({*calibration, *held_out}) == len(calibration) + len(held_out)
    assert len({ord(character) >> 8 for character in "".join(calibration) if character < "\u3400"}) >= 6


@pytest.mark.parametrize(("count", "calibrating", "held"), [(3, 3, 0), (40, 32, 8), (5000, 32, 12)])
def test_a_files_prompts_come_first_and_the_rest_of_them_are_held_out(tmp_path, tiny_target, count, calibrating, held):
    (file := tmp_path / "own.txt").write_text("".join(f"Ticket {number}.\n" for number in range(count)) * 2)
    sets = decoded_texts(tiny_target, calibration=str(file))
    assert [sum("Ticket" in text for text in texts) for texts in sets] == [calibrating, held]
    assert len({*sets[0], *sets[1]}) == 32 + 12


def test_a_long_prompt_loses_its_middle(tmp_path, tiny_target):
    (file := tmp_path / "own.txt").write_text("Start " + "middle " * 10**6 + "end.")
    text = decoded_texts(tiny_target, calibration=str(file))[0][0]
    assert "Start middle" in text
    assert "middle end." in text
    assert len(text) <= 1024


def test_a_model_without_a_chat_template_and_with_a_short_context_is_calibrated(tmp_path):
    folder = write_checkpoint(tmp_path / "model", max_position_embeddings=16)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    assert decoded_texts(folder)[0][0] == "My lses?"
    assert (engine_of(folder).path / "weights.bin").exists()


@pytest.mark.parametrize(
    ("contents", "quantization", "words"),
    [("", "int8", "target.calibration: .* holds no prompts"), ("Hi", "none", "quantization none uses none")],
)
def test_a_file_that_is_of_no_use_is_refused_before_the_build(tmp_path, tiny_target, contents, quantization, words):
    (file := tmp_path / "own.txt").write_text(contents)
    with pytest.raises(RecipeError, match=words):
        build_of(tiny_target, calibration=str(file), quantization=quantization).dry_run(tmp_path / "repo")


def test_a_model_that_overflows_is_refused_and_leaves_nothing_in_the_cache(tmp_path, tiny_target, cache_folder):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][:] = 3e38
    save_file(tensors, folder / "model.safetensors")
    recipe = write_recipe(tmp_path, {"model": str(folder), "quantization": "int4"})
    assert "logits are not finite" in cli("build", recipe, "--out", tmp_path / "repo", status=1).stderr
    assert {entry["kind"] for entry in report(["cache", "list"])["entries"]} == {"cpu kernels"}


def test_a_draft_with_another_tokenizer_is_calibrated_in_its_own_template_and_tokens(tmp_path, tiny_target):
    draft = write_named_checkpoint(tmp_path / "draft", "narrow")
    plan = Build(load_recipe(write_recipe(tmp_path, tiny_target, draft))).plan
    texts = texts_for(plan.draft, plan.chat_for(plan.draft))
    assert tokenizer_named("narrow").decode(texts.calibration[0], False).startswith("<s>[")
    assert texts.end_ids == [tokenizer_named("narrow").token_to_id("</s>")]
    assert plan.chat_for(plan.target) is plan.chat
