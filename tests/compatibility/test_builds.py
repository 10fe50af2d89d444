"""Today's build commands take the release's engines and cache, and write what the release's readers expect."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from compatibility.checks import assert_same_answers_up_to_near_ties
from compatibility.deployment import gpu_machine
from compatibility.pins import shapes
from compatibility.pins.reports import report
from compatibility.release import environment_of, recorded
from specserve.runtime.api.manifest import RepositoryError
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.commands import SPECSERVE, cli, write_recipe
from support.families import family_config, write_family


@pytest.fixture
def old_cache(stored, cache_folder):
    return shutil.copytree(stored / "cache", cache_folder)


@pytest.fixture(scope="module")
def machine(tmp_path_factory, stored):
    with gpu_machine(tmp_path_factory.mktemp("machine"), stored / "source") as machine:
        yield machine


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_the_cache_lists_its_entries(old_cache):
    listed = {entry["key"]: entry for entry in report(["cache", "list"])["entries"]}
    assert listed.keys() == recorded("cache").keys()
    for key, entry in recorded("cache").items():
        assert (listed[key]["kind"], listed[key]["label"]) == (entry["kind"], entry["label"])
        assert key in cli("cache", "list").stdout


@pytest.mark.parametrize("backend", ["cpu", "torch", "llmapi", "tensorrt"])
def test_a_build_hits_the_cache_for_both_models_and_its_manifest_keeps_every_key(
    stored, old_cache, machine, tmp_path, backend
):
    built = report(["build", stored / f"recipes/{backend}.yaml", "--out", tmp_path / "repo"])["engines"]
    assert {role: engine["cache_hit"] for role, engine in built.items()} == {"target": True, "draft": True}
    assert {engine["key"] for engine in built.values()} <= recorded("cache").keys()
    then, now = (manifest(folder) | {"files": {}} for folder in (stored / "repositories" / backend, tmp_path / "repo"))
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(now))) == []
    assert (now["format"], now["version"]) == (then["format"], then["version"])


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_repo_takes_the_engines(stored, cache_folder, machine, tmp_path, backend):
    engines, out = stored / "engines" / backend, tmp_path / "repo"
    folders = ["--target-engine", engines / "target", "--draft-engine", engines / "draft"]
    cli("repo", stored / f"recipes/{backend}.yaml", *folders, "--out", out)
    given, taken = ({file["sha256"] for file in manifest(folder)["files"].values()} for folder in (engines, out))
    assert given
    assert given <= taken
    if backend == "cpu":
        assert_same_answers_up_to_near_ties(out)


def test_a_build_replaces_the_releases_repository_in_place(stored, old_cache, tmp_path):
    out = shutil.copytree(stored / "repositories/cpu", tmp_path / "repo")
    cli("build", stored / "recipes/cpu.yaml", "--out", out)
    assert manifest(out)["files"] != manifest(stored / "repositories/cpu")["files"]
    assert_same_answers_up_to_near_ties(out)


def test_the_releases_cpu_engines_give_the_same_bits_as_those_built_today(stored, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    cases = {
        "int8": family_config("qwen3", rope_parameters=None, max_position_embeddings=64, attention_bias=True, **window),
        "none": family_config("llama", mlp_bias=True, tie_word_embeddings=True, rms_norm_eps=0.01),
    }
    for quantization, config in cases.items():
        folder = tmp_path / quantization
        write_family(folder / "model", config).to(torch.bfloat16).save_pretrained(folder / "model")
        recipe = write_recipe(folder, {"model": str(folder / "model"), "quantization": quantization})
        old = environment_of(stored / "source") | {"SPECSERVE_CACHE": str(folder / "cache")}
        subprocess.run([*SPECSERVE, "engines", recipe, "--out", folder / "old"], env=old, check=True, cwd=folder)
        cli("engines", recipe, "--out", folder / "new")
        assert [(folder / age / "target/model.onnx").exists() for age in ("old", "new")] == [True, False]
        then, now = (CpuRunner(folder / age / "target", 64, 1) for age in ("old", "new"))
        assert np.array_equal(*(runner.forward([Segment(0, 0, range(40), 40)])[0] for runner in (then, now)))
        (folder / "old/target/model.onnx").write_bytes(b"not a graph")
        with pytest.raises(RepositoryError, match="not an ONNX graph"):
            CpuRunner(folder / "old/target", 64, 1)
