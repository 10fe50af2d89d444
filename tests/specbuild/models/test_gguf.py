"""However GGUF is named, the error says that it is not read, and what to name instead."""

import pytest

from specbuild.models.checkpoint import sources
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe

WORDS = "GGUF is not read, so name the original checkpoint"


def refusal(*arguments):
    return " ".join(cli(*arguments, status=2).output.split())


def write_gguf(path, size=2**22):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"GGUF\x03\x00\x00\x00".ljust(size, b"\xff"))
    return path


@pytest.mark.parametrize(("name", "size"), [("model-Q4_K_M.gguf", 2**22), ("sha256-0123", 2**22), ("small.GGUF", 64)])
def test_a_file_as_the_model_or_the_recipe(tmp_path, tiny_target, name, size):
    path = write_gguf(tmp_path / name, size)
    for arguments in (
        ["check", path],
        ["build", path, "--out", tmp_path / "out"],
        ["serve", path, "--dry-run"],
        ["generate", "Hi", "--recipe", path],
        ["generate", "Hi", "--target", path],
        ["init", "--target", path, "--out", tmp_path / "new.yaml"],
        ["check", write_recipe(tmp_path, tiny_target, path)],
    ):
        assert WORDS in refusal(*arguments), arguments


@pytest.mark.parametrize("name", ["org/model-GGUF/model-Q8_0.gguf", "hf.co/org/model-GGUF:Q4_K_M", "org/model.gguf"])
def test_a_file_on_the_hub(tmp_path, name):
    assert WORDS in refusal("check", write_recipe(tmp_path, name))


@pytest.mark.parametrize("has_config", [False, True])
def test_a_folder_that_has_no_other_weights(tmp_path, has_config):
    folder = write_gguf(tmp_path / "model/model-Q4_K_M.gguf").parent
    if has_config:
        (folder / "config.json").write_text('{"model_type": "llama"}')
    assert WORDS in refusal("check", write_recipe(tmp_path, folder))
    assert f"--target {folder}" in refusal("serve", folder, "--dry-run")
    assert WORDS in refusal("serve", "--target", folder, "--dry-run")
    cli("check", write_recipe(tmp_path, write_checkpoint(folder)))


def test_a_repository_on_the_hub_that_has_no_other_weights(tmp_path, monkeypatch):
    files = [{"rfilename": name} for name in ("README.md", "Q8_0/model-00001-of-00002.gguf")]
    info = sources.hub.ModelInfo(id="org/model-GGUF", sha="0" * 40, siblings=files)
    monkeypatch.setattr(sources.hub, "model_info", lambda *_, **__: info)
    assert WORDS in refusal("check", write_recipe(tmp_path, "org/model-GGUF"))
