"""Today's build commands take the release's engines and cache, and write what the release's readers expect."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from compatibility.checks import assert_same_answers, assert_same_form
from compatibility.pins import shapes
from compatibility.pins.reports import report
from compatibility.release import COMMITS, FIRST, RECORDED_IN, SECOND, environment_of, recorded
from specbuild import LocalClient
from specbuild.migrations.cpu_engine import convert_engine
from specbuild.models.checkpoint import Checkpoint
from specserve import Client
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.commands import SPECSERVE, cli, serving, write_recipe
from support.families import family_config, write_family
from support.machines import GpuMachine


@pytest.fixture(params=COMMITS)
def version(request):
    return request.param


@pytest.fixture
def old_cache(releases, version, cache_folder):
    return shutil.copytree(releases[version] / "cache", cache_folder)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with GpuMachine(tmp_path_factory.mktemp("machine")).active() as machine:
        yield machine


def recipe_of(stored, name, tmp_path):
    """The stored recipe, with the line that the changelog asks for to keep a cpu target in int8."""
    text = (stored / f"recipes/{name}.yaml").read_text().replace("../models", str(stored / "models"))
    (recipe := tmp_path / "recipe.yaml").write_text(
        text.replace("target:\n", "target:\n  quantization: int8\n") if name == "cpu" else text
    )
    return recipe


def assert_answers_in_process(repository, version=SECOND, name="cpu"):
    with LocalClient(repository) as client:
        assert_same_answers(client, version, name)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_the_cache_lists_its_entries(old_cache, version):
    listed = {entry["key"]: entry for entry in report(["cache", "list"])["entries"]}
    assert listed.keys() == recorded("cache", version).keys()
    for key, entry in recorded("cache", version).items():
        assert (listed[key]["kind"], listed[key]["label"]) == (entry["kind"], entry["label"])
        assert key in cli("cache", "list").stdout


@pytest.mark.parametrize("backend", ["torch", "llmapi", "tensorrt"])
def test_a_build_hits_the_cache_for_both_models_and_its_manifest_keeps_every_key(
    releases, version, old_cache, machine, tmp_path, monkeypatch, backend
):
    stored, out = releases[version], tmp_path / "repo"
    monkeypatch.setattr(Checkpoint, "fetch_weights", None)
    built = report(["build", recipe_of(stored, backend, tmp_path), "--out", out])["engines"]
    assert {role: engine["cache_hit"] for role, engine in built.items()} == {"target": True, "draft": True}
    then, now = (manifest(folder) | {"files": {}} for folder in (stored / "repositories" / backend, out))
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(now))) == []
    assert (now["format"], now["version"]) == (then["format"], then["version"])


def test_a_cached_int8_engine_is_calibrated_anew_and_the_old_one_still_makes_a_repository(
    releases, version, old_cache, tmp_path
):
    stored, out, recipe = releases[version], tmp_path / "repo", recipe_of(releases[version], "cpu", tmp_path)
    old = {
        each["label"].rpartition("/")[2]: old_cache / "v1" / each["key"] / "files"
        for each in report(["cache", "list"])["entries"]
        if each["kind"] == "cpu engine"
    }
    built = report(["build", recipe, "--out", out])["engines"]
    assert not any(engine["cache_hit"] for engine in built.values())
    then, now = (manifest(folder) | {"files": {}} for folder in (stored / "repositories/cpu", out))
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(now))) == []
    folders = [f"--{role}-engine={old[role]}" for role in ("target", "draft")]
    cli("repo", recipe, *folders, "--out", out)
    assert not list(out.rglob("model.onnx"))
    assert_answers_in_process(out)


def test_repo_takes_the_tensorrt_engines(releases, version, cache_folder, machine, tmp_path):
    engines, out = releases[version] / "engines/tensorrt", tmp_path / "repo"
    folders = ["--target-engine", engines / "target", "--draft-engine", engines / "draft"]
    cli("repo", releases[version] / "recipes/tensorrt.yaml", *folders, "--out", out)
    given, taken = ({file["sha256"] for file in manifest(folder)["files"].values()} for folder in (engines, out))
    assert given
    assert given <= taken


def test_repo_takes_the_int8_cpu_engines_of_a_recipe_that_names_no_quantization(releases, version, tmp_path):
    engines, out = releases[version] / "engines/cpu", tmp_path / "repo"
    folders = ["--target-engine", engines / "target", "--draft-engine", engines / "draft"]
    cli("repo", releases[version] / "recipes/cpu.yaml", *folders, "--out", out)
    assert manifest(out)["target"]["quantization"] == "int8"
    assert_answers_in_process(out)


def test_a_build_replaces_the_releases_repository_in_place(releases, version, old_cache, tmp_path):
    old = releases[version] / "repositories/cpu"
    cli("build", releases[version] / "recipes/cpu.yaml", "--out", out := shutil.copytree(old, tmp_path / "repo"))
    assert manifest(out)["files"] != manifest(old)["files"]
    assert_answers_in_process(out, FIRST)  # The first release's answers are also those of float32.


def test_a_pushed_build_is_pulled_whole_and_served(releases, cache_folder, tmp_path):
    stored, out = releases[SECOND], tmp_path / "repo"
    pinned = recorded("reports/push", SECOND)["reference"].replace(RECORDED_IN, str(stored))
    assert_same_form("pull", report(["pull", pinned, "--out", out]), SECOND)
    assert (out / "manifest.json").read_bytes() == (stored / "repositories/cpu/manifest.json").read_bytes()
    with serving(f"file://{stored}/pushed") as server, Client(server.url) as client:
        assert_same_answers(client, SECOND, "cpu")


def test_the_releases_repository_is_pushed_again_as_the_same_build(releases, tmp_path):
    store = shutil.copytree(releases[SECOND] / "pushed", tmp_path / "pushed")
    pushed = report(["push", releases[SECOND] / "repositories/cpu", f"file://{store}"])
    assert_same_form("push", pushed, SECOND)
    assert pushed["reference"] == recorded("reports/push", SECOND)["reference"].replace(RECORDED_IN, str(tmp_path))
    assert pushed["bytes_moved"] == 0


@pytest.mark.parametrize("name", ["torch", "head"])
def test_a_build_hits_the_remote_cache(releases, cache_folder, tmp_path, name):
    remote, out = shutil.copytree(releases[SECOND] / "remote", tmp_path / "remote"), tmp_path / "repo"
    recipe = recipe_of(releases[SECOND], name, tmp_path)
    built = report(["build", recipe, "--out", out, "--remote-cache", f"file://{remote}"])["engines"]
    assert {role: engine["cache_hit"] for role, engine in built.items()} == {"target": True, "draft": True}
    assert_answers_in_process(out, name=name)


def test_the_releases_cpu_engines_give_the_logits_of_those_built_today(stored, tmp_path, monkeypatch):
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    cases = {
        "int8": family_config("qwen3", rope_parameters=None, max_position_embeddings=64, attention_bias=True, **window),
        "none": family_config("llama", mlp_bias=True, tie_word_embeddings=True, rms_norm_eps=0.01),
    }
    for quantization, config in cases.items():
        folder = tmp_path / quantization
        write_family(folder / "model", config).to(torch.bfloat16).save_pretrained(folder / "model")
        recipe = write_recipe(folder, {"model": str(folder / "model"), "quantization": quantization})
        (folder / "onnxruntime.py").touch()  # The release looks for it, but does not build with it.
        old = environment_of(stored / "source", folder) | {"SPECSERVE_CACHE": str(folder / "cache")}
        subprocess.run([*SPECSERVE, "engines", recipe, "--out", folder / "old"], env=old, check=True, cwd=folder)
        cli("engines", write_recipe(folder, folder / "model"), "--out", folder / "new")
        convert_engine(folder / "old/target", folder / "converted/target")
        then, now = (
            CpuRunner(folder / age / "target", 64, 1).forward([Segment(0, 0, range(40), 40)])[0]
            for age in ("converted", "new")
        )
        assert np.abs(then - now).mean() <= (0.05 * now.std() if quantization == "int8" else 0)
    monkeypatch.setenv("SPECSERVE_CACHE", old["SPECSERVE_CACHE"])
    monkeypatch.setattr(Checkpoint, "fetch_weights", None)
    assert report(["engines", recipe, "--out", folder / "cached"])["engines"]["target"]["cache_hit"]
