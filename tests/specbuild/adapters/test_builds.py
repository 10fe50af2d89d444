"""An adapter as target.model, from the recipe to the answers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from specbuild import LocalClient
from specbuild.models.checkpoint.lora.adapter import Adapter
from specbuild.models.checkpoint.sources import FolderSource
from specbuild.pipeline import Build
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from specserve.runtime.api.manifest import Manifest
from support.adapters import edit_config, greedy, load_model, logits, write_adapter
from support.checkpoints import TEMPLATE, byte_tokenizer, write_checkpoint, write_tokenizer
from support.commands import SPECSERVE, cli, write_recipe
from support.hub import _commit as commit_of
from support.hub import running_hub
from support.transformers_models import write_model

pytestmark = pytest.mark.usefixtures("cache_folder")

PROMPT = [72, 101, 108, 108, 111]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A fine-tune with a token of its own, on a base of three shards."""
    (folder := tmp_path_factory.mktemp("trained")).chmod(0o755)
    base = write_checkpoint(folder / "base", shards=3)
    edit_config(base, "model.safetensors.index.json", metadata={})  # transformers needs the key.
    model = write_adapter(folder / "sql", base, vocab_size=272, modules_to_save=["embed_tokens", "lm_head"])
    write_tokenizer(folder / "sql", byte_tokenizer(["<|sql|>"]), template="<|sql|>" + TEMPLATE)
    return folder / "sql", base, model


@pytest.fixture
def copies(trained, tmp_path):
    """The adapter and its base, which a test may change."""
    adapter, base = (shutil.copytree(each, tmp_path / "models" / each.name) for each in trained[:2])
    edit_config(adapter, base_model_name_or_path=str(base))
    return adapter, base


def build(folder, target, status=0, **keys):
    result = cli(
        "build", write_recipe(folder, target, **keys), "--out", folder / "repo", "--json", "--force", status=status
    )
    return result.stderr if status else json.loads(result.stdout)


def merges():
    return sum(entry.kind == "merged weights" for entry in Cache().summaries())


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_answers_are_pefts_and_the_adapters_own_tokenizer_is_used(trained, backend):
    adapter, base, model = trained
    recipe = {"backend": backend, "target": {"model": str(adapter)}, "draft": {"model": str(base)}}
    with LocalClient(recipe | {"limits": {"max_seq_len": 64}}) as client:
        answer = client.generate("", input_ids=PROMPT, max_tokens=12, end_id=-1).token_ids
        assert client.tokenize([{"role": "user", "content": "Hi"}])[0] == 259
        assert (client.model, client.describe().target) == ("sql", "sql")
    assert answer == greedy(model, PROMPT, 12) != greedy(load_model(base), PROMPT, 12)


@pytest.mark.parametrize("backend", ["llmapi", "vllm"])
def test_an_engine_that_loads_checkpoints_gets_the_merged_one(trained, machine, tmp_path, backend):
    build(tmp_path, trained[0], backend=backend)
    entry = Manifest.read(tmp_path / "repo").target
    assert (entry.model, entry.vocab_size) == ("sql", 272)
    torch.testing.assert_close(
        logits(load_model(tmp_path / "repo" / entry.path)), logits(trained[2]), atol=1e-4, rtol=0
    )


def test_tensorrt_converts_the_merged_weights(trained, machine, tmp_path):
    keys = [build(tmp_path, each, backend="tensorrt")["engines"]["target"]["key"] for each in trained[1::-1]]
    assert keys[0] != keys[1]
    assert merges() == 1
    config = tmp_path / "repo" / Manifest.read(tmp_path / "repo").target.path / "config.json"
    assert json.loads(config.read_text())["pretrained_config"]["vocab_size"] == 272


def test_the_cache_follows_the_content_of_both_and_not_their_places(copies, tmp_path):
    adapter, base = copies

    def is_reused(target):
        return build(tmp_path, target, backend="torch")["engines"]["target"]["cache_hit"]

    cli("check", write_recipe(tmp_path, adapter))
    assert "merge it into" in cli("build", tmp_path / "recipe.yaml", "--out", tmp_path / "repo", "--dry-run").stdout
    assert merges() == 0
    assert not is_reused(adapter)
    assert is_reused(
        {"model": str(shutil.copytree(adapter, tmp_path / "a")), "base": str(shutil.copytree(base, tmp_path / "b"))}
    )
    edit_config(adapter, lora_alpha=9)
    assert not is_reused(adapter)
    write_checkpoint(base, seed=1, shards=3)
    assert not is_reused(adapter)
    path = adapter / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    assert not is_reused(adapter)
    assert merges() == 4


def test_a_base_on_the_trainers_machine_is_named_with_the_way_out(copies, tmp_path):
    adapter, base = copies
    edit_config(adapter, base_model_name_or_path="/scratch/job-7/llama")
    error = cli("generate", "Hi", "--target", adapter, status=2).stderr
    assert "'/scratch/job-7/llama', which is a path on its trainer's machine" in error
    assert "as `base`" in error
    cli("check", write_recipe(tmp_path, {"model": str(adapter), "base": "models/base"}))
    assert "needs none" in build(tmp_path, {"model": str(base), "base": str(base)}, status=2)
    assert "is an adapter too" in build(tmp_path, {"model": str(adapter), "base": str(adapter)}, status=2)


def test_a_template_alone_replaces_the_bases(copies, tmp_path):
    adapter, base = copies
    (adapter / "tokenizer.json").unlink()
    (base / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = Build(load_recipe(write_recipe(tmp_path, adapter))).plan.target.checkpoint.tokenizer
    assert (tokenizer.chat_template, len(tokenizer.tokens)) == ("<|sql|>" + TEMPLATE, 259)


def test_whole_weights_beside_an_adapter_are_used_with_a_warning(copies, tmp_path):
    adapter, base = copies
    for path in adapter.glob("adapter_*"):
        shutil.copy(path, base)
    assert "used as they are" in " ".join(cli("check", write_recipe(tmp_path, base)).output.split())
    build(tmp_path, {"model": str(base), "base": str(base)}, backend="torch")
    assert Manifest.read(tmp_path / "repo").target.vocab_size == 272


@pytest.mark.parametrize("file", ["sql/adapter_model.safetensors", "base/model-00002-of-00003.safetensors"])
def test_the_result_is_private_if_either_source_is(copies, tmp_path, file):
    assert "private_source" not in build(tmp_path, copies[0], backend="torch")
    (tmp_path / "models" / file).chmod(0o600)
    assert build(tmp_path, copies[0], backend="torch")["private_source"] == str(tmp_path / "models" / file)
    assert not (tmp_path / "repo/tiny").stat().st_mode & 0o077


def test_a_merge_needs_neither_pytorch_nor_peft(trained):
    script = (
        "import sys; sys.modules.update(torch=None, peft=None)\n"
        "from specbuild.pipeline import Build; from specbuild.recipe import parse_recipe\n"
        "build = Build(parse_recipe({'backend': 'cpu', 'target': {'model': sys.argv[1]}}))\n"
        "build.plan.target.checkpoint.fetch_weights()"
    )
    subprocess.run([sys.executable, "-c", script, trained[0]], check=True)
    assert merges() == 1


@pytest.mark.full
def test_from_the_hub_check_fetches_no_weights_and_a_build_works_offline(copies, tmp_path):
    adapter, base = copies

    def run(*arguments, status=0, **variables):
        environment = {k: v for k, v in os.environ.items() if k not in ("HF_HUB_CACHE", "HF_HUB_OFFLINE")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "", **variables}
        done = subprocess.run([*SPECSERVE, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    with running_hub() as hub:
        hub.publish("org/base", write_checkpoint(tmp_path / "later", hidden_size=32))
        hub.publish("org/base", base, revision="v1")
        hub.publish("me/sql", adapter)
        recipe = write_recipe(tmp_path, "me/sql", backend="torch")
        # An adapter from the hub may not choose a folder of this machine, even one that exists.
        assert "trainer's machine" in run("check", recipe, status=2)
        shutil.rmtree(tmp_path / "hf")
        edit_config(adapter, base_model_name_or_path="org/base", revision="v1")
        assert "org/base" in run("check", recipe)
        assert not [name for name in hub.downloads if name.endswith(".safetensors")]
        deployed = run("deploy", recipe, "--allow-anonymous")
        assert [commit_of(folder) in deployed for folder in (adapter, base)] == [True, True]
        run("build", recipe, "--out", tmp_path / "repo")
    target = Manifest.read(tmp_path / "repo").target
    assert (target.model, len(target.revision)) == ("me/sql", 40)
    run("build", recipe, "--out", tmp_path / "offline", HF_HUB_OFFLINE="1", SPECSERVE_CACHE=str(tmp_path / "other"))
    assert Manifest.read(tmp_path / "offline").files == Manifest.read(tmp_path / "repo").files


def test_a_path_into_the_trainers_hub_cache_gives_the_id_and_the_commit(copies):
    commit = "0123456789" * 4
    edit_config(copies[0], base_model_name_or_path=f"/data/hub/models--org--base-8B/snapshots/{commit}")
    base = Adapter(FolderSource(copies[0], Cache())).base
    assert (base.model, base.revision) == ("org/base-8B", commit)


def test_a_base_whose_headers_cannot_be_read_is_matched_in_the_build(copies, tmp_path, monkeypatch):
    expected = build(tmp_path, copies[0], backend="torch")["engines"]["target"]["key"]
    monkeypatch.setattr("specbuild.models.checkpoint.sources.FolderSource.shapes", lambda *_: {})
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "other"))
    assert "only in the build" in " ".join(cli("check", tmp_path / "recipe.yaml").output.split())
    assert build(tmp_path, copies[0], backend="torch")["engines"]["target"]["key"] == expected
    write_checkpoint(copies[1], shards=3, intermediate_size=96)
    assert "but its base's is" in build(tmp_path, copies[0], backend="torch", status=2)


def test_an_engine_that_may_tie_the_head_regardless_refuses_an_untied_one(tmp_path):
    write_model(tmp_path / "base", "gpt2")
    write_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=["lm_head"])
    for backend, refuses in (("vllm", True), ("torch", False)):
        findings = Build(load_recipe(write_recipe(tmp_path, tmp_path / "adapter", backend=backend))).findings()
        assert any("tie the two regardless" in each.message for each in findings) == refuses


def test_a_relative_base_is_found_from_the_adapter_and_not_from_the_current_folder(copies, tmp_path, monkeypatch):
    adapter, base = copies
    edit_config(adapter, base_model_name_or_path=f"./{base.name}")
    (elsewhere := tmp_path / "elsewhere" / base.name).mkdir(parents=True)
    monkeypatch.chdir(elsewhere.parent)
    assert str(base) in "".join(cli("check", write_recipe(tmp_path, adapter)).output.split())
