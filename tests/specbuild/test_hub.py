"""Hub ids, through the real hub client against a stand-in hub."""

import json
import os
import shutil
import subprocess

import pytest

from support.checkpoints import byte_tokenizer, write_checkpoint
from support.commands import SPECSERVE, write_recipe
from support.hub import running_hub


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def build(hub, tmp_path, cache_folder):
    def run(target, draft=None, status=0, **variables):
        environment = {**os.environ, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": ""}
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            environment.pop(name, None)
        command = [*SPECSERVE, "build", write_recipe(tmp_path, target, draft), "--out", tmp_path / "out", "--json"]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else json.loads(done.stdout)["engines"]["target"]

    return run


def test_only_needed_files_are_fetched_and_a_cached_engine_needs_no_weights(hub, build, tmp_path):
    folder = write_checkpoint(tmp_path / "v1", shards=2)
    for decoy in ("consolidated.safetensors", "pytorch_model.bin", "model.gguf", "README.md", "modeling.py"):
        (folder / decoy).write_text("not needed")
    hub.publish("org/model", write_checkpoint(tmp_path / "main", seed=1))
    hub.publish("org/model", folder, revision="v1")
    target = {"model": "org/model", "revision": "v1"}

    assert not build(target)["cache_hit"]
    assert sorted(name.removeprefix("org/model/") for name in hub.downloads) == [
        "config.json",
        "generation_config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert build(target, HF_HUB_OFFLINE="1")["cache_hit"]

    shutil.rmtree(tmp_path / "hf")  # a CI runner that restored only our cache
    hub.downloads.clear()
    assert build(target)["cache_hit"]
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_mismatched_pair_is_refused_before_any_weights_are_fetched(hub, build, tmp_path, tiny_target):
    hub.publish("org/target", tiny_target)
    hub.publish("org/draft", write_checkpoint(tmp_path / "draft", tokenizer=byte_tokenizer(swap="ab")))
    assert "different token maps" in build("org/target", "org/draft", status=2)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_gated_model_needs_its_token(hub, build, tiny_target):
    hub.publish("org/gated", tiny_target)
    hub.tokens["org/gated"] = "hf_test"
    assert "org/gated is gated" in build("org/gated", status=2)
    assert not build("org/gated", HF_TOKEN="hf_test")["cache_hit"]


def test_missing_models_and_revisions_are_reported_together(hub, build, tiny_target):
    hub.publish("org/model", tiny_target)
    message = build("org/nothing", {"model": "org/model", "revision": "v9"}, status=2)
    assert "target: org/nothing is not on the hub" in message
    assert "draft: org/model has no revision 'v9'" in message
    assert "Cannot download org/model" in build("org/model", status=1, HF_HUB_OFFLINE="1")
