"""No copy of a checkpoint is more readable than the checkpoint."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from heads.loading import RANDOM, TARGET
from specbuild.store import output, pieces
from specserve.runtime.api.files import users_file
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs modes"),
    pytest.mark.usefixtures("cache_folder"),
]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def is_open(path, top):
    """Whether another user who may enter `top` can read the file."""
    folders = [folder for folder in path.parents if top in folder.parents]
    return any(
        path.stat().st_mode & 4 << shift and all(folder.stat().st_mode & 1 << shift for folder in folders)
        for shift in (0, 3)
    )


def exposed(top, *but):
    """The files with any content that another user can read, apart from those of the test's own making."""
    own = [top / name for name in ("models", "machine", "recipe.yaml", "cache/timing", *but)]
    files = [path for path in top.rglob("*") if path.is_file() and not any(map(path.is_relative_to, own))]
    return [path for path in files if path.stat().st_size and is_open(path, top)]


def assert_public(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if not is_open(path, folder.parent)] == []


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "models/group/model")


@pytest.fixture
def private(model):
    (model / "model.safetensors").chmod(0o600)
    return model


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("model.safetensors", 0o600),
        ("model.safetensors", 0o640),
        ("tokenizer.json", 0o600),
        (".", 0o700),
        ("..", 0o750),
    ],
)
def test_whatever_hides_a_checkpoint_hides_its_copies(tmp_path, model, name, mode):
    (model / name).chmod(mode)
    (link := tmp_path / "models/link").symlink_to(model)
    modes = {path: path.stat().st_mode for path in model.parent.rglob("*")}
    said = cli("build", write_recipe(tmp_path, link), "--out", tmp_path / "out").stderr
    assert exposed(tmp_path) == []
    assert f"not everyone can read {(model / name).resolve()}." in said
    assert {path: path.stat().st_mode for path in modes} == modes


@pytest.mark.parametrize("backend", ["cpu", "torch", "llmapi", "tensorrt"])
def test_every_stage_of_every_backend_is_private_while_it_is_written(tmp_path, private, machine, backend, monkeypatch):
    link_or_copy, seen = output.link_or_copy, []

    def watched(*arguments, **keys):
        link_or_copy(*arguments, **keys)
        seen.append(exposed(tmp_path))

    monkeypatch.setattr(output, "link_or_copy", watched)
    recipe = write_recipe(tmp_path, private, backend=backend)
    for verb in ("convert", "engines", "build"):
        cli(verb, recipe, "--out", tmp_path / verb)
    (private / "model.safetensors").chmod(0o644)  # Now only the engine's own folder says that it is private.
    cli("repo", recipe, "--target-engine", tmp_path / "engines/target", "--out", tmp_path / "repo")
    assert seen
    assert not any([*seen, exposed(tmp_path)])


@pytest.mark.parametrize("backend", ["torch", "llmapi"])
def test_a_private_head_is_enough(tmp_path, machine, backend):
    target = shutil.copytree(TARGET, tmp_path / "models/target")
    (head := shutil.copytree(RANDOM["eagle3-plain"], tmp_path / "models/head")).chmod(0o700)
    cli("build", write_recipe(tmp_path, target, head, backend=backend), "--out", tmp_path / "out")
    assert exposed(tmp_path) == []


def test_a_public_and_a_private_copy_share_an_entry_and_keep_their_own_readers(tmp_path, model, cache_folder):
    (model / "notes.txt").touch(0o600)  # No build reads it.
    recipe = write_recipe(tmp_path, model)
    cli("build", recipe, "--out", tmp_path / "public")
    (cache_folder / "v1").chmod(0o755)  # as earlier releases made it
    model.chmod(0o700)
    report = json.loads(cli("build", recipe, "--out", tmp_path / "out", "--json").stdout)
    assert (report["engines"]["target"]["cache_hit"], report["private_source"]) == (True, str(model))
    assert exposed(tmp_path, "public") == []
    assert_public(tmp_path / "public")
    model.chmod(0o755)
    cli("build", recipe, "--out", tmp_path / "out")
    assert_public(tmp_path / "out")


def test_an_entry_of_a_stricter_umask_still_gives_a_public_repository(tmp_path, model):
    recipe = write_recipe(tmp_path, model)
    os.umask(0o077)
    cli("engines", recipe, "--out", tmp_path / "first")
    os.umask(0o022)
    cli("build", recipe, "--out", tmp_path / "out")
    assert_public(tmp_path / "out")
    assert (tmp_path / "first/target/weights.bin").stat().st_mode & 0o777 == 0o600


def test_a_repository_beside_its_checkpoint_in_a_closed_home_can_be_mounted(tmp_path, model):
    (tmp_path / "models").chmod(0o700)
    cli("build", write_recipe(tmp_path, model), "--out", tmp_path / "models/repo")
    assert_public(tmp_path / "models/repo")


def test_a_file_system_without_modes_gets_no_private_weights(tmp_path, private, monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    build = ["build", write_recipe(tmp_path, private), "--out", tmp_path / "out"]
    assert "Name another --out" in cli(*build, status=1).stderr
    assert exposed(tmp_path) == []
    os.chmod(tmp_path / "cache/v1", 0o777)
    assert "Set SPECSERVE_CACHE" in cli(*build, status=1).stderr


def test_a_remote_cache_in_a_folder_and_its_downloads_are_private(tmp_path, private, monkeypatch):
    build = ["engines", write_recipe(tmp_path, private), "--json", "--remote-cache", (tmp_path / "store").as_uri()]
    cli(*build, "--out", tmp_path / "first")
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "fresh"))
    assert json.loads(cli(*build, "--out", tmp_path / "second").stdout)["engines"]["target"]["cache_hit"]
    assert exposed(tmp_path) == []


def test_a_push_and_a_pull_are_as_private_as_the_build(tmp_path, private, monkeypatch):
    recipe, url = write_recipe(tmp_path, private), (tmp_path / "store").as_uri()
    cli("build", recipe, "--out", tmp_path / "out")
    cli("push", tmp_path / "out", url)
    assert exposed(tmp_path) == []

    opened = shutil.copytree(tmp_path / "store", tmp_path / "models/bucket", copy_function=shutil.copyfile)
    append, modes = pieces._Part.append, set()
    monkeypatch.setattr(pieces._Part, "append", lambda *a: (modes.add(a[0].path.stat().st_mode & 0o777), append(*a)))
    cli("pull", opened.as_uri(), "--out", tmp_path / "pulled")  # Like a bucket, that copy has lost the modes.
    assert (modes, exposed(tmp_path)) == ({0o600}, [])

    (private / "model.safetensors").chmod(0o644)
    cli("build", recipe, "--out", tmp_path / "out")
    cli("push", tmp_path / "out", url)
    assert all(is_open(path, tmp_path) for path in (tmp_path / "store/v1/files").iterdir())
    cli("pull", url, "--out", tmp_path / "pulled")
    assert_public(tmp_path / "pulled")


def test_a_private_files_next_contents_are_private_while_they_are_written(tmp_path):
    (tmp_path / "file").touch(0o600)
    with users_file(tmp_path / "file") as partial:
        partial.write_text("new")
        assert exposed(tmp_path) == []
