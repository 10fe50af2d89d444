"""Today's build commands take the release's engines and cache, and write what the release's readers expect."""

import json
import shutil

import pytest

from compatibility.checks import assert_same_answers
from compatibility.deployment import gpu_machine
from compatibility.pins import shapes
from compatibility.pins.reports import report
from compatibility.release import recorded
from specbuild import LocalClient
from support.commands import cli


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
        with LocalClient(out) as client:
            assert_same_answers(client, "cpu")


def test_a_build_replaces_the_releases_repository_in_place(stored, old_cache, tmp_path):
    out = shutil.copytree(stored / "repositories/cpu", tmp_path / "repo")
    cli("build", stored / "recipes/cpu.yaml", "--out", out)
    assert manifest(out)["files"] != manifest(stored / "repositories/cpu")["files"]
    with LocalClient(out) as client:
        assert_same_answers(client, "cpu")
