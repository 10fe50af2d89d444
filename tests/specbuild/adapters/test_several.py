"""A recipe's `adapters`, as far as the repository."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from specbuild.deploy.sources import at_commits, opened_commits
from specbuild.errors import RecipeError
from specbuild.pipeline import Build
from specbuild.recipe import load_recipe
from specserve import InvalidRequest
from specserve.launch.integrity import check_files
from specserve.runtime.api.manifest import Manifest, RepositoryError
from support.adapters import edit_config, load_model, logits, write_adapter
from support.checkpoints import TEMPLATE, byte_tokenizer, write_checkpoint, write_tokenizer
from support.commands import build_repository, cli, write_recipe
from support.current_models import CURRENT, write_current
from support.transformers_models import KINDS, write_model

pytestmark = pytest.mark.usefixtures("cache_folder")

UNEVEN = {"use_rslora": True, "rank_pattern": {"v_proj": 12}, "alpha_pattern": {r"0\.mlp\.up_proj": 3}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_target):
    (folder := tmp_path_factory.mktemp("several")).chmod(0o755)
    configs = {"sql": UNEVEN, "chat": {"seed": 1, "init_lora_weights": "nora"}}
    return {name: (folder / name, write_adapter(folder / name, tiny_target, **each)) for name, each in configs.items()}


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained["chat"][0], tmp_path / "chat")


@pytest.fixture
def findings(tmp_path, tiny_target):
    def find(adapters, level="error", target=tiny_target, backend="vllm"):
        adapters = adapters if isinstance(adapters, (dict, list)) else {"mine": str(adapters)}
        try:
            found = Build(load_recipe(write_recipe(tmp_path, target, backend=backend, adapters=adapters))).findings()
        except RecipeError as error:
            return str(error)
        return " ".join(str(each) for each in found if each.level == level and "adapter" in each.message)

    return find


def test_they_reach_the_repository_by_every_route_and_compute_as_before(trained, tiny_target, machine, tmp_path):
    adapters = {"sql": str(trained["sql"][0]), "chat": {"model": str(trained["chat"][0])}}
    root = build_repository(tmp_path, tiny_target, backend="vllm", adapters=adapters)
    manifest = Manifest.read(root)
    assert {name: each.rank for name, each in manifest.adapters.items()} == {"sql": 12, "chat": 4}
    assert set(manifest.info(chat=True).adapters) == {"sql", "chat"}
    for name, entry in manifest.adapters.items():
        copy = peft.PeftModel.from_pretrained(load_model(tiny_target), root / entry.path)
        torch.testing.assert_close(logits(copy), logits(trained[name][1]))
    manifest.check_adapter("sql")
    with pytest.raises(InvalidRequest, match=r"adapter is 'sqll'.*one of chat, sql"):
        manifest.check_adapter("sqll")

    cli("engines", tmp_path / "recipe.yaml", "--out", tmp_path / "engines")
    cli("repo", tmp_path / "recipe.yaml", "--target-engine", tmp_path / "engines/target", "--out", tmp_path / "staged")
    cli("pull", cli("push", root, f"file://{tmp_path}/store").stdout.strip(), "--out", tmp_path / "pulled")
    for other in (tmp_path / "staged", tmp_path / "pulled"):
        assert (Manifest.read(other).adapters, Manifest.read(other).files) == (manifest.adapters, manifest.files)
        check_files(other, manifest, checksums=True)
    (tmp_path / "pulled" / manifest.adapters["sql"].path / "adapter_model.safetensors").unlink()
    with pytest.raises(RepositoryError, match="adapters/sql"):
        check_files(tmp_path / "pulled", manifest, checksums=False)


def test_the_plan_has_room_for_every_matrix_at_the_largest_rank(trained, tiny_target, tmp_path):
    adapters = {name: str(folder) for name, (folder, _) in trained.items()}
    with_them, without = (
        Build(load_recipe(write_recipe(tmp_path, tiny_target, backend="vllm", adapters=each)))
        for each in (adapters, {})
    )
    matrices = [each for name, each in load_file(tiny_target / "model.safetensors").items() if "_proj" in name]
    expected = 2 * 16 * 2 * sum(sum(each.shape) for each in matrices)  # two slots of rank 16, in 16 bits
    assert (with_them.plan.adapter_bytes, without.plan.adapter_bytes) == (expected, 0)
    assert with_them.builder.footprint()[0].weights - without.builder.footprint()[0].weights == expected


def test_a_private_adapter_makes_the_repository_private(adapter, tiny_target, machine, tmp_path):
    (adapter / "adapter_model.safetensors").chmod(0o600)
    root = build_repository(tmp_path, tiny_target, backend="vllm", adapters={"chat": str(adapter)})
    assert not (root / "tiny").stat().st_mode & 0o077


def test_the_copy_has_the_targets_names_and_no_vision_tower(adapter, machine, tmp_path):
    base, path = write_checkpoint(tmp_path / "base"), adapter / "adapter_model.safetensors"
    save_file(
        {f"language_model.{k}": v for k, v in load_file(base / "model.safetensors").items()}, base / "model.safetensors"
    )
    own = load_file(path)
    tower = {key.replace(".layers.", ".vision_tower.layers."): each.clone() for key, each in own.items()}
    save_file({key.replace(".layers.", ".language_model.layers."): each for key, each in own.items()} | tower, path)
    root = build_repository(tmp_path, base, backend="vllm", adapters={"chat": str(adapter)})
    expected = {key.replace(".model.layers.", ".language_model.model.layers."): each for key, each in own.items()}
    torch.testing.assert_close(load_file(root / "tiny/1/adapters/chat/adapter_model.safetensors"), expected)
    assert "14 matrices that read no text" in " ".join(cli("check", tmp_path / "recipe.yaml").output.split())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "whole tensors, such as lm_head.weight"),
        ({"vocab_size": 272}, "whole tensors, such as embed_tokens.weight"),
        ({"target_modules": ["q_proj", "lm_head"]}, "the embeddings or the head"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj"], "rank_pattern": {"1.self_attn.q_proj": 513}}, "a rank of 513"),
    ],
)
def test_what_vllm_would_refuse_or_pass_over_is_named(findings, tiny_target, tmp_path, config, words):
    write_adapter(tmp_path / "adapter", tiny_target, **config)
    assert words in (error := findings(tmp_path / "adapter"))
    assert "target.model" in error


def test_experts_are_served_only_merged(findings, tmp_path):
    write_model(tmp_path / "base", "mixtral", **KINDS["mixtral"])
    write_adapter(tmp_path / "adapter", tmp_path / "base", target_modules="all-linear")
    assert "routed experts" in findings(tmp_path / "adapter", target=tmp_path / "base")


@pytest.mark.parametrize(("module", "is_refused"), [("k_proj", True), ("v_proj", False)])
def test_llama_4s_reordered_matrices_are_served_only_merged(findings, tmp_path, module, is_refused):
    write_current(base := tmp_path / "base", "llama-4")
    write_adapter(tmp_path / "adapter", base, kind=CURRENT["llama-4"].architecture, target_modules=[module])
    assert ("q_proj or k_proj" in findings(tmp_path / "adapter", target=base)) == is_refused


def test_another_base_is_an_error_by_its_shapes_and_a_warning_by_its_name(findings, adapter, tiny_draft, tmp_path):
    assert findings(adapter) == findings(adapter, "warning") == ""
    assert "was trained on" in findings(adapter, "warning", target=tiny_draft)
    assert "of shape [64, 128]" in findings(adapter, target=write_checkpoint(tmp_path / "thin", intermediate_size=96))
    assert "no such matrix" in findings(adapter, target=write_checkpoint(tmp_path / "short", num_hidden_layers=1))


@pytest.mark.parametrize(("inner", "fits"), [(128, True), (96, False)])
def test_a_quantized_target_is_matched_by_its_packed_shapes(findings, adapter, tmp_path, inner, fits):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    path = write_checkpoint(tmp_path / "awq", intermediate_size=inner, quantization_config=awq) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if "_proj" in name]:
        outputs, inputs = tensors.pop(name).shape
        tensors[name.replace(".weight", ".qweight")] = torch.zeros(inputs, outputs // 8, dtype=torch.int32)
    save_file(tensors, path)
    assert (findings(adapter, target=path.parent) == "") == fits


def test_a_tokenizer_or_template_of_its_own_is_not_used_silently(findings, adapter):
    write_tokenizer(adapter)
    assert findings(adapter, "warning") == ""
    write_tokenizer(adapter, byte_tokenizer(["<|sql|>"]), template=TEMPLATE + "!")
    assert "another tokenizer and another chat template" in findings(adapter, "warning")


def test_faults_of_the_recipe_are_named(findings, adapter, tiny_target):
    path = str(adapter)
    assert "does not apply to the cpu backend, only to vllm" in findings(adapter, backend="cpu")
    assert "has the name '../up'" in findings({"../up": path})
    assert "differ only in case" in findings({"sql": path, "SQL": path})
    assert "the name of the model itself" in findings({"tiny": path})
    assert "adapters.sql.revison is not a recipe key. Did you mean revision?" in findings(
        {"sql": {"model": path, "revison": "a"}}
    )
    assert "adapters.sql.model is missing" in findings({"sql": {"revision": "a"}})
    assert "adapters.sql is None" in findings({"sql": None})
    assert "adapters is [" in findings([path])
    assert f"adapters.mine: {tiny_target} has no adapter_config.json" in findings(tiny_target)
    edit_config(adapter, init_lora_weights="pissa")
    assert "pissa" in findings(adapter)


def test_pinning_gives_each_adapter_of_the_hub_its_commit(adapter, tiny_target, tmp_path):
    recipe = load_recipe(write_recipe(tmp_path, tiny_target, backend="vllm", adapters={"chat": str(adapter)}))
    plan = Build(recipe).plan
    assert at_commits(recipe, opened_commits(plan)) == recipe
    plan.adapters[0].adapter.source.commit = "0" * 40
    pinned = at_commits(recipe, opened_commits(plan))
    assert pinned.model_dump(exclude_unset=True)["adapters"]["chat"]["revision"] == "0" * 40
