"""Offline, half a checkpoint is not taken for all of it. The caches here are laid out as huggingface_hub's."""

import hashlib
import json

import pytest
from huggingface_hub import constants

from specserve.runtime.api.manifest import Manifest
from support.checkpoints import END, EOT, TEMPLATE, write_checkpoint
from support.commands import cli, write_recipe

COMMIT = "a" * 40
SMALL = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture
def model(tmp_path):
    folder = write_checkpoint(tmp_path / "model", shards=2, transformers_version="4.55.0")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def snapshot(model, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "hub/models--org--model"
    for name in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (home / name).mkdir(parents=True)
    (home / "refs/main").write_text(COMMIT)
    for path in model.iterdir():
        (blob := home / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()).write_bytes(path.read_bytes())
        (home / "snapshots" / COMMIT / path.name).symlink_to(f"../../blobs/{blob.name}")
    return home / "snapshots" / COMMIT


def write_tree(home, folder, *more):
    files = {name: {"size": 1, "blob_id": "b" * 40} for name in (*(path.name for path in folder.glob("[!.]*")), *more)}
    (home / "trees").mkdir(parents=True)
    (home / f"trees/{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))


@pytest.fixture
def build(tmp_path):
    def run(target="org/model", status=0):
        said = cli("build", write_recipe(tmp_path, target), "--out", tmp_path / "out", status=status).stderr
        return said if status else Manifest.read(tmp_path / "out").end_ids

    return run


@pytest.mark.parametrize("name", [*SMALL, "tokenizer.json", "hf_quant_config.json", "model-00002-of-00002.safetensors"])
def test_a_listed_file_that_was_never_downloaded_is_named(snapshot, build, name):
    write_tree(snapshot.parents[1], snapshot, name)
    (snapshot / name).unlink(missing_ok=True)
    assert f"{name} of org/model was not downloaded" in build(status=2)
    assert name in build(snapshot, status=2)


def test_files_that_no_build_reads_may_be_missing(snapshot, build):
    write_tree(snapshot.parents[1], snapshot, "README.md", "pytorch_model.bin", "onnx/model.onnx", "vocab.json")
    assert build() == [END, EOT]


def test_a_listing_shows_that_a_commit_has_no_such_file(snapshot, build):
    (snapshot / "generation_config.json").unlink()
    write_tree(snapshot.parents[1], snapshot)
    assert build() == [END]


def test_a_whole_download_needs_no_listing(snapshot, build):
    assert build() == [END, EOT]


@pytest.mark.parametrize("name", SMALL)
def test_without_a_listing_a_file_that_transformers_saves_is_missed(snapshot, build, name):
    (snapshot / name).unlink()
    said = build(status=2)
    assert f"{name} of org/model was not downloaded" in said
    assert f"name {snapshot} as the model" in said
    assert END in build(snapshot)


def test_a_file_that_the_hub_said_it_lacks_is_not_missed(snapshot, build):
    (snapshot / "generation_config.json").unlink()
    (never := snapshot.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (never / "generation_config.json").touch()
    assert build() == [END]


def test_what_an_earlier_release_downloaded_and_built_is_whole(snapshot, build):
    (snapshot / "generation_config.json").unlink()
    write_tree(snapshot.parents[1], snapshot)
    build()
    (snapshot.parents[1] / f"trees/{COMMIT}.json").unlink()  # It left an entry in our cache, and no listing.
    assert build() == [END]


def test_a_link_whose_blob_is_gone_is_named(snapshot, build):
    build()
    (snapshot / "generation_config.json").resolve().unlink()
    assert "generation_config.json of org/model was not downloaded" in build(status=2)


def test_half_a_download_into_a_folder_is_named_but_a_file_that_the_user_removed_is_not(model, build):
    write_tree(records := model / ".cache/huggingface", model)
    (model / "generation_config.json").unlink()
    assert f"generation_config.json of {model} was not downloaded" in build(model, status=2)
    (records / "download").mkdir()
    (records / "download/generation_config.json.metadata").touch()
    assert build(model) == [END]
