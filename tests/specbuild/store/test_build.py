"""The cache, and the folder that a build writes."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specserve.launch.integrity import check_files, record_files
from specserve.runtime.api.manifest import Manifest, RepositoryError
from support.checkpoints import END, EOT, write_checkpoint
from support.commands import SPECSERVE, cli, write_recipe

pytestmark = pytest.mark.usefixtures("cache_folder")


def hits(recipe, out, *flags):
    engines = json.loads(cli("build", recipe, "--out", out, "--json", *flags).stdout)["engines"]
    return {role: engine["cache_hit"] for role, engine in engines.items()}


def assert_whole(out):
    found = {name: record for name, record in record_files(out).items() if "/" in name}
    assert found == Manifest.read(out).files


def test_the_cache_is_keyed_by_content(tmp_path):
    target, draft = write_checkpoint(tmp_path / "target"), write_checkpoint(tmp_path / "draft", seed=1)
    recipe, out = write_recipe(tmp_path, target, draft), tmp_path / "out"
    assert hits(recipe, out) == {"target": False, "draft": False}
    assert hits(recipe, out) == {"target": True, "draft": True}

    before = (draft / "model.safetensors").stat()
    write_checkpoint(draft, seed=2)  # the same path, size and modification time
    os.utime(draft / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hits(recipe, out) == {"target": True, "draft": False}

    moved = shutil.copytree(target, tmp_path / "moved")
    assert hits(write_recipe(tmp_path, moved, limits={"max_seq_len": 99}), out) == {"target": True}
    assert hits(write_recipe(tmp_path, {"model": str(target), "quantization": "int8"}), out) == {"target": False}
    write_checkpoint(target, rope_theta=5e5)
    assert hits(write_recipe(tmp_path, target), out) == {"target": False}
    assert_whole(out)


def test_a_repository_is_self_contained(tmp_path, tiny_target, tiny_draft, cache_folder):
    out = tmp_path / "out"
    hits(write_recipe(tmp_path, tiny_target, tiny_draft), out)
    shutil.rmtree(cache_folder)
    assert_whole(out)
    manifest = Manifest.read(out)
    assert (manifest.name, manifest.end_ids, manifest.target.max_seq_len) == ("tiny", [END, EOT], 4096)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert str(tiny_target.parent) not in (out / "manifest.json").read_text()
    copied = out / manifest.tokenizer / "tokenizer.json"
    assert copied.read_bytes() == (tiny_target / "tokenizer.json").read_bytes()


def test_an_engine_damaged_through_its_hard_link_is_built_again(tmp_path, tiny_target):
    recipe, out = write_recipe(tmp_path, tiny_target), tmp_path / "out"
    hits(recipe, out)
    with (out / "tiny/1/target/weights.bin").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(RepositoryError, match="again with --force"):
        check_files(out, Manifest.read(out), checksums=True)
    assert hits(recipe, out, "--force") == {"target": False}
    assert_whole(out)


KILLED_BUILD = """
import os, pathlib, sys
from specserve.cli.root import main
import specbuild.backends.cpu.conversion as weights, specbuild.repository
owner = {"check_all_read": weights.Weights, "rename": pathlib.Path, "write_config": specbuild.repository}
setattr(owner[sys.argv[1]], sys.argv[1], lambda *_: os.kill(os.getpid(), 9))
main(sys.argv[2:])
"""


@pytest.mark.parametrize("step", ["check_all_read", "write_config", "rename"])
def test_a_killed_build_leaves_nothing_that_looks_finished(tmp_path, tiny_target, tiny_draft, step):
    out = tmp_path / "out"
    hits(write_recipe(tmp_path, tiny_draft, name="old"), out)
    flags = [] if step == "rename" else ["--force"]  # Once the swap has begun, no other model is left to protect.
    recipe = write_recipe(tmp_path, tiny_target)
    killed = subprocess.run([sys.executable, "-c", KILLED_BUILD, step, "build", recipe, "--out", out, "--force"])
    assert killed.returncode == -9
    if step == "rename":
        with pytest.raises(RepositoryError, match="not a finished model repository"):
            Manifest.read(out)
    else:
        assert Manifest.read(out).name == "old"
    assert hits(recipe, out, *flags) == {"target": step != "check_all_read"}
    assert_whole(out)


def test_builds_at_once_share_one_engine_and_one_folder(tmp_path, tiny_target):
    command = [*SPECSERVE, "build", write_recipe(tmp_path, tiny_target), "--out", tmp_path / "out", "--json"]
    builds = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    reports = [json.loads(build.communicate()[0]) for build in builds]
    assert sorted(report["engines"]["target"]["cache_hit"] for report in reports) == [False, True, True]
    assert_whole(tmp_path / "out")


@pytest.mark.parametrize("built_before", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "tiny/1/notes.txt", "other_model/config.pbtxt", ".git/HEAD"])
def test_out_never_destroys_what_we_did_not_write(tmp_path, tiny_target, name, built_before):
    recipe, out = write_recipe(tmp_path, tiny_target), tmp_path / "out"
    if built_before:
        hits(recipe, out)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    before = {path: record for path, record in record_files(out).items() if path != ".specserve-lock"}
    for flags in ([], ["--force"]):
        assert "which specserve did not write" in cli("build", recipe, "--out", out, *flags, status=2).stderr
    assert {path: record for path, record in record_files(out).items() if path != ".specserve-lock"} == before


def test_a_config_that_was_tuned_by_hand_is_not_overwritten(tmp_path, tiny_target):
    recipe, config = write_recipe(tmp_path, tiny_target), tmp_path / "out/tiny/config.pbtxt"
    hits(recipe, tmp_path / "out")
    config.write_text(config.read_text() + "# mine\n")
    assert "was edited" in cli("build", recipe, "--out", tmp_path / "out", status=2).stderr
    config.unlink()
    assert hits(recipe, tmp_path / "out") == {"target": True}


def test_out_may_not_be_a_file_or_hold_another_tools_manifest(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target)
    assert "is a file" in cli("build", recipe, "--out", recipe, status=2).stderr
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"format": "web app", "files": ["manifest.json"]}')
    assert "holds manifest.json" in cli("build", recipe, "--out", tmp_path / "site", status=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "has no tensor model.norm.weight"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": np.ones(128)}), "up_proj.bias"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(3)}), "where its config means [64]"),
        (lambda tensors: tensors.update({"model.norm.weight": np.full(64, np.nan)}), "NaN"),
        (None, "not a whole safetensors file"),
    ],
)
def test_unsound_weights_are_refused(tmp_path, change, message):
    file = write_checkpoint(tmp_path / "model") / "model.safetensors"
    if change:
        tensors = load_file(file)
        change(tensors)
        save_file(tensors, file)
    else:
        file.write_bytes(file.read_bytes()[:-100])
    assert message in cli("build", write_recipe(tmp_path, file.parent), "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()
