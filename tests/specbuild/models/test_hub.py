"""Hub ids, through the real hub client against a stand-in hub."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support.checkpoints import write_checkpoint
from support.commands import SPECSERVE, write_recipe
from support.hub import running_hub


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def build(hub, tmp_path, cache_folder):
    def run(target, draft=None, status=0, verb="build", **variables):
        environment = {**os.environ, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": ""}
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            environment.pop(name, None)
        command = [*SPECSERVE, verb, write_recipe(tmp_path, target, draft)]
        command += ["--out", tmp_path / "out", "--json"] if verb == "build" else []
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        if verb != "build":
            return done.stdout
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


def test_a_faulty_pair_is_refused_before_any_weights_are_fetched(hub, build, tmp_path, tiny_target):
    hub.publish("org/target", tiny_target)
    hub.publish("org/draft", write_checkpoint(tmp_path / "draft", hidden_act="unheard of"))
    assert "unheard of" in build("org/target", "org/draft", status=2)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_gated_model_needs_its_token(hub, build, tiny_target):
    hub.publish("org/gated", tiny_target)
    hub.tokens["org/gated"] = "hf_test"
    assert "org/gated is gated" in build("org/gated", status=2)
    assert "the token's account has not been granted access" in build("org/gated", status=2, HF_TOKEN="hf_other")
    assert not build("org/gated", HF_TOKEN="hf_test")["cache_hit"]


def test_missing_models_and_revisions_are_reported_together(hub, build, tiny_target):
    hub.publish("org/model", tiny_target)
    message = build("org/nothing", {"model": "org/model", "revision": "v9"}, status=2)
    assert "target: org/nothing is not on the hub" in message
    assert "draft: org/model has no revision 'v9'" in message
    assert "Cannot download org/model: HF_HUB_OFFLINE is set" in build("org/model", status=1, HF_HUB_OFFLINE="1")


NOW = {"Retry-After": 0}


def test_a_busy_or_failing_hub_is_asked_again(hub, build, tiny_target):
    hub.publish("org/model", tiny_target)
    hub.refusals = [
        ("/api/models", 429, {"RateLimit": '"api";r=0;t=0'}),
        ("/api/models", 503, {}),
        ("model.safetensors", 429, NOW),  # asked for its checksum
        ("model.safetensors", 502, NOW),
    ]
    assert not build("org/model")["cache_hit"]
    assert not hub.refusals


@pytest.mark.parametrize(
    ("status", "cause"), [(429, "limits the rate of requests (429)"), (500, "fails with status 500")]
)
def test_a_hub_that_goes_on_refusing_is_given_up_with_the_cause(hub, build, tiny_target, status, cause):
    hub.publish("org/model", tiny_target)
    hub.refusals = [("/api/models", status, NOW)] * 9
    assert f"Cannot download org/model: the hub {cause}" in build("org/model", status=1)
    assert len(hub.refusals) == 3


def test_a_token_that_is_rejected_or_too_narrow_is_named(hub, build, tiny_target):
    hub.publish("org/model", tiny_target)
    hub.accounts = {"hf_valid"}
    assert "does not accept the token" in build("org/model", status=2, HF_TOKEN="hf_revoked")
    hub.refusals = [("config.json", 403, {"X-Error-Message": "Please enable access to gated repositories"})] * 2
    message = build("org/model", status=2, HF_TOKEN="hf_valid")
    assert "forbids reading org/model (403: 'Please enable access to gated repositories')" in message


@pytest.mark.parametrize("shards", [1, 2])
def test_an_offline_build_after_a_check_says_that_the_weights_were_never_fetched(hub, build, tmp_path, shards):
    hub.publish("org/model", write_checkpoint(tmp_path / "model", shards=shards))
    build("org/model", verb="check")
    message = build("org/model", status=2, HF_HUB_OFFLINE="1").splitlines()[-1]
    assert re.search(r"HF_HUB_OFFLINE is set\), and model\S*safetensors.* was not downloaded before", message)


def test_a_hub_model_is_sized_by_the_hubs_count_of_its_tensors(hub, build, tiny_target):
    hub.publish("org/model", tiny_target)
    hub.parameters["org/model"] = 3 * 2**28
    assert "target weights 3.0 " in build("org/model", verb="check")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_model_that_is_downloaded_whole_does_not_wait_for_the_hub(hub, build, tmp_path):
    hub.publish("org/model", write_checkpoint(tmp_path / "model", shards=2))
    build("org/model")
    hub.refusals = [("/api/models", 429, {"Retry-After": 320})]  # longer than a test may take
    assert build("org/model")["cache_hit"]


@pytest.mark.full
def test_an_offline_build_names_a_file_that_an_interrupted_build_never_fetched(hub, build, tmp_path, tiny_target):
    hub.publish("org/model", tiny_target)
    hub.refusals = [("generation_config.json", 500, NOW)] * 99
    assert "Cannot download generation_config.json of org/model" in build("org/model", status=1)
    (snapshot,) = tmp_path.glob("hf/hub/*/snapshots/*")
    shutil.copy(tiny_target / "model.safetensors", snapshot)
    message = build("org/model", status=2, HF_HUB_OFFLINE="1")
    assert "generation_config.json of org/model was not downloaded before" in message


@pytest.mark.parametrize("closed", ["nothing", "the download", "the model on the hub"])
def test_a_closed_home_folder_makes_only_a_private_models_repository_private(hub, build, tmp_path, tiny_target, closed):
    hub.publish("org/model", tiny_target)
    hub.private = {"org/model"} if closed == "the model on the hub" else set()
    (tmp_path / "hf").mkdir(0o700)
    build("org/model")
    if closed == "the download":
        next(tmp_path.glob("hf/hub/*/snapshots/*/model.safetensors")).chmod(0o600)
    build("org/model", HF_HUB_OFFLINE="1")
    assert bool((tmp_path / "out/tiny").stat().st_mode & 0o005) == (closed == "nothing")
