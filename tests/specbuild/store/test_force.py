"""Nothing of the user's is replaced without --force."""

import json
import shutil

import pytest

from specbuild.backends.cpu.builder import CpuBuilder
from specserve.launch.integrity import check_files, record_files
from specserve.runtime.api.manifest import Manifest
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe

pytestmark = pytest.mark.usefixtures("cache_folder")


def build_repository(folder, target, draft=None, **keys):
    """Unlike the shared one, it does not pass --force."""
    cli("build", write_recipe(folder, target, draft, **keys), "--out", folder / "repo")
    return folder / "repo"


def refusal(folder, *command):
    """What the command says. It must leave the folder as it was."""
    before = record_files(folder)
    said = cli(*command, status=2).stderr
    assert record_files(folder) == before
    assert "--force" in said
    return said


def edit(path):
    """Keeps the size."""
    content = path.read_bytes()
    if path.name == "manifest.json":
        path.write_bytes(content.replace(b'"max_queue": 128', b'"max_queue": 256'))
    else:
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    "name", ["tiny/1/model.py", "tiny/1/tokenizer/tokenizer_config.json", "tiny/1/target/weights.bin", "manifest.json"]
)
def test_an_edit_of_any_file_stops_a_build_or_a_pull_before_its_work(tmp_path, tiny_target, name, monkeypatch):
    out, url = build_repository(tmp_path, tiny_target), (tmp_path / "store").as_uri()
    built = (out / name).read_bytes()
    cli("push", out, url)
    for command in (("build", tmp_path / "recipe.yaml"), ("pull", url)):
        edit(out / name)
        with monkeypatch.context() as patch:
            patch.setattr(CpuBuilder, "engine", lambda *_: pytest.fail("The build began."))
            assert f"{out / name} was edited" in refusal(out, *command, "--out", out)
        cli(*command, "--out", out, "--force")
        assert (out / name).read_bytes() == built


def test_an_edit_during_the_build_is_kept(tmp_path, tiny_target, monkeypatch):
    out, install = build_repository(tmp_path, tiny_target), CpuBuilder.install
    monkeypatch.setattr(
        CpuBuilder, "install", lambda *a: ((out / "tiny/1/model.py").write_text("mine"), install(*a))[1]
    )
    cli("build", tmp_path / "recipe.yaml", "--out", out, status=2)
    assert (out / "tiny/1/model.py").read_text() == "mine"


def test_force_mends_a_manifest_that_cannot_be_read(tmp_path, tiny_target):
    out = build_repository(tmp_path, tiny_target)
    (out / "manifest.json").write_text("{")
    refusal(out, "build", tmp_path / "recipe.yaml", "--out", out)
    cli("build", tmp_path / "recipe.yaml", "--out", out, "--force")
    check_files(out, Manifest.read(out), checksums=True)


def test_an_edit_of_one_repositorys_config_reaches_no_other(tmp_path, tiny_target):
    first, second = (build_repository(tmp_path / name, tiny_target, backend="torch") for name in "ab")
    edit(first / "tiny/1/target/config.json")
    check_files(second, Manifest.read(second), checksums=True)


@pytest.mark.parametrize("verb", ["build", "convert", "engines", "repo"])
def test_another_model_is_replaced_only_with_force(tmp_path, verb):
    def command(target, **keys):
        recipe, engines = write_recipe(tmp_path, target, **keys), []
        if verb == "repo":
            cli("engines", recipe, "--out", tmp_path / "engines", "--force")
            engines = ["--target-engine", tmp_path / "engines/target"]
        return verb, recipe, *engines, "--out", tmp_path / "out"

    first, second = (write_checkpoint(tmp_path / f"run{seed}/final", seed=seed) for seed in (1, 2))
    cli(*command(first))
    assert "different model: 'other'" in refusal(tmp_path / "out", *command(first, name="other"))
    assert "from another folder of that name" in refusal(tmp_path / "out", *command(second))
    cli(*command(second), "--force")
    cli(*command(second))


def test_the_same_model_needs_no_force(tmp_path, tiny_draft):
    target = write_checkpoint(tmp_path / "model")
    out = build_repository(tmp_path, target)
    (out / ".specserve-written").unlink()  # Earlier releases wrote none.
    build_repository(tmp_path, target, tiny_draft, backend="torch", limits={"max_seq_len": 99})
    build_repository(tmp_path, write_checkpoint(target, seed=7))  # trained further
    build_repository(tmp_path, target.rename(tmp_path / "moved"))
    assert Manifest.read(out).target.model == "moved"


def test_an_earlier_releases_repository_is_protected_too(tmp_path, tiny_target, tiny_draft):
    out = build_repository(tmp_path, tiny_target)
    (out / ".specserve-written").unlink()
    assert "different model" in refusal(out, "build", write_recipe(tmp_path, tiny_draft), "--out", out)
    edit(out / "tiny/1/model.py")
    assert "was edited" in refusal(out, "build", write_recipe(tmp_path, tiny_target), "--out", out)


def test_a_folder_that_was_emptied_takes_any_model(tmp_path, tiny_target, tiny_draft):
    out = build_repository(tmp_path, tiny_target)
    shutil.rmtree(out / "tiny")  # `rm -r repo/*` leaves the hidden files.
    (out / "manifest.json").unlink()
    assert Manifest.read(build_repository(tmp_path, tiny_draft)).target.model == "tiny-draft"


def test_a_push_moves_latest_to_another_model_only_with_force(tmp_path, tiny_target, tiny_draft):
    store, url = tmp_path / "store", (tmp_path / "store").as_uri()
    cli("push", build_repository(tmp_path, tiny_target), url)
    cli("push", build_repository(tmp_path, tiny_target, limits={"max_seq_len": 99}), url)
    other = build_repository(tmp_path / "other", tiny_draft)
    assert "different model" in refusal(store, "push", other, url, "--overwrite")
    assert cli("push", other, url, "--force").stdout.strip().endswith((store / "v1/latest").read_text())


@pytest.mark.parametrize("name", ["tiny/1/tokenizer/chat_template.jinja", "guard/config.pbtxt"])
def test_a_push_that_would_leave_out_what_a_server_reads_is_refused(tmp_path, tiny_target, name):
    out, url = build_repository(tmp_path, tiny_target), (tmp_path / "store").as_uri()
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    assert "is not part of the build" in refusal(tmp_path / "store", "push", out, url)
    cli("push", out, url, "--force")


def test_init_keeps_a_schema_file(tmp_path):
    init = ["init", "--backend", "cpu", "--target", "org/model", "--out", tmp_path / "recipe.yaml"]
    (schema := tmp_path / "specserve.schema.json").write_text("mine")
    assert "was left alone" in cli(*init).stderr
    assert schema.read_text() == "mine"
    cli(*init, "--force")
    assert json.loads(schema.read_text())["title"] == "specserve recipe"
