"""A merged adapter computes what PEFT does, and any that cannot be merged is refused by name."""

import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from specbuild.errors import RecipeError
from specbuild.models.checkpoint import Checkpoint, open_source
from specbuild.models.checkpoint.lora import config as lora_config
from specbuild.models.checkpoint.lora import merge
from specbuild.models.checkpoint.tensors import shapes_in
from specbuild.recipe import parse_recipe
from specbuild.store.cache import Cache
from support.adapters import TOKENS, edit_config, load_model, logits, write_adapter
from support.checkpoints import write_checkpoint
from support.current_models import CURRENT, write_current
from support.transformers_models import KINDS, LLAMA_LIKE, write_model

pytestmark = pytest.mark.usefixtures("cache_folder")

TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MOE = {**LLAMA_LIKE, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}  # gate_up is square.


def opened(adapter, **keys):
    spec, cache = parse_recipe({"backend": "cpu", "target": {"model": str(adapter), **keys}}).target, Cache()
    return Checkpoint(open_source(spec, cache), cache, False)


def merged_folder(adapter):
    checkpoint, folder = opened(adapter), adapter.with_name("merged")
    folder.mkdir()
    for name in ("config.json", *checkpoint.weight_files, *[checkpoint.index_file] * bool(checkpoint.weight_index)):
        shutil.copyfile(checkpoint.source.fetch(name), folder / name)
    assert checkpoint.tensor_shapes == shapes_in(checkpoint.fetch_weights())
    return folder


def assert_merges(base, kind=None, **config):
    """Return the merged model."""
    trained = write_adapter(base.with_name("adapter"), base, kind=kind, **config)
    model = load_model(merged_folder(base.with_name("adapter")), kind)
    tokens = torch.cat([TOKENS, torch.tensor([[config.get("vocab_size", 264) - 1]])], 1)
    torch.testing.assert_close(logits(model, tokens), logits(trained, tokens), atol=2e-4, rtol=1e-4)
    assert (logits(model)[..., :264] - logits(load_model(base, kind))).abs().max() > 0.01
    return model


@pytest.fixture
def _small_blocks(monkeypatch):
    """Each matrix then takes several blocks and a shorter last one, as a real one does."""
    monkeypatch.setattr(merge, "BLOCK", 700)


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2, r"1\.mlp\.up_proj": 7}, "alpha_pattern": {"^.*0.*proj": 3}},
        {"use_dora": True, "target_modules": ["q_proj", "down_proj", *TABLES]},
        {"target_modules": r".*\.(q|v)_proj", "exclude_modules": ["1.self_attn.q_proj"], "bias": "all"},
        {"lora_bias": True, "bias": "lora_only", "target_modules": ["k_proj"], "layers_to_transform": 0},
        {"modules_to_save": ["norm", *TABLES], "vocab_size": 272},
        {"trainable_token_indices": {"embed_tokens": [260, 5], "lm_head": [7]}, "init_lora_weights": "mica"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_merged_logits_equal_pefts(tmp_path, config):
    write_model(tmp_path / "base", "llama", **LLAMA_LIKE, attention_bias=True)
    assert not assert_merges(tmp_path / "base", **config).config.tie_word_embeddings


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        ({"vocab_size": 272}, True),
        ({"target_modules": ["embed_tokens"], "vocab_size": 272}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": TABLES}, False),
        ({"modules_to_save": ["embed_tokens"], "vocab_size": 272}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [271, 3], "vocab_size": 272}, True),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}, False),
    ],
)
def test_a_tied_head_is_untied_only_if_it_was_in_training(tmp_path, config, stays_tied):
    model = write_model(tmp_path / "whole", "llama", **LLAMA_LIKE, tie_word_embeddings=True)
    model.save_pretrained(base := tmp_path / "base", max_shard_size="40KB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "whole" / name, base)
    assert assert_merges(base, **config).config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize(("factor", "config"), [(1, {"trainable_token_indices": [3]}), (2, {})])
def test_a_tied_head_that_is_stored_too_stays_in_its_own_shard(tmp_path, factor, config):
    """If it differs from the embeddings, transformers uses it whatever the config says."""
    write_model(base := tmp_path / "base", "llama", **LLAMA_LIKE, tie_word_embeddings=True)
    tensors = load_file((base / "model.safetensors").rename(base / "body.safetensors"))
    save_file({"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, base / "head.safetensors")
    homes = dict.fromkeys(tensors, "body.safetensors") | {"lm_head.weight": "head.safetensors"}
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    assert_merges(base, **config)
    assert "lm_head.weight" not in load_file(tmp_path / "merged/body.safetensors")


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize(
    ("kind", "sizes", "config"),
    [
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "use_dora": True}),
        ("gpt_neox", KINDS["gpt_neox"], {"target_modules": ["query_key_value", "embed_in", "lm_head"]}),
        ("gemma2", KINDS["gemma2"], {"target_modules": ["o_proj", "embed_tokens"]}),
        ("mixtral", KINDS["mixtral"], {"target_modules": "all-linear"}),
        ("qwen3_moe", MOE, {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}),
        ("gpt_oss", KINDS["gpt_oss"] | {"intermediate_size": 32}, {"target_parameters": EXPERTS}),  # Down is square.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_layouts(tmp_path, kind, sizes, config):
    write_model(tmp_path / "base", kind, **sizes)
    assert_merges(tmp_path / "base", **{"target_modules": ["q_proj"]} | config)


@pytest.mark.full
@pytest.mark.parametrize("family", [name for name in CURRENT if name != "deepseek-v4"])
def test_current_families(tmp_path, family):
    write_current(tmp_path / "base", family)
    kind = CURRENT[family].architecture
    experts = [name.partition(".experts.")[2] for name, _ in load_model(tmp_path / "base", kind).named_parameters()]
    stacks = sorted({f"experts.{name}" for name in experts if name.endswith("_proj")})
    modules = r"(?!.*(vision|visual|audio)).*\.(q_proj|q_b_proj|o_proj|in_proj_qkv|w1)"
    assert_merges(tmp_path / "base", kind, target_modules=modules, target_parameters=stacks)


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma-4", "mistral-3", "qwen3.5"])
def test_a_multimodal_model_with_a_head_and_tokens_of_its_own(tmp_path, family):
    write_current(tmp_path / "base", family)
    tables = {"modules_to_save": TABLES, "vocab_size": 400}
    assert_merges(tmp_path / "base", CURRENT[family].architecture, target_modules=r".*language.*o_proj", **tables)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_names_of_any_release_and_class_find_a_multimodal_decoder(tmp_path, prefix):
    write_adapter(tmp_path / "adapter", write_checkpoint(tmp_path / "base"))
    expected = load_file(opened(tmp_path / "adapter").fetch_weights()[0])
    for path, old, new in (
        ("base/model.safetensors", "", "language_model."),
        ("adapter/adapter_model.safetensors", "base_model.model.model.", f"base_model.model.{prefix}"),
    ):
        save_file(
            {new + key.removeprefix(old): each for key, each in load_file(tmp_path / path).items()}, tmp_path / path
        )
    found = load_file(opened(tmp_path / "adapter").fetch_weights()[0])
    torch.testing.assert_close(found, {f"language_model.{key}": each for key, each in expected.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_rounded_once_and_keep_their_type(tmp_path, dtype):
    path = write_checkpoint(tmp_path / "base") / "model.safetensors"
    save_file({key: each.to(dtype) for key, each in load_file(path).items()}, path)
    exact = write_adapter(tmp_path / "adapter", tmp_path / "base").merge_and_unload().state_dict()
    found = load_file(opened(tmp_path / "adapter").fetch_weights()[0])
    assert {each.dtype for each in found.values()} == {dtype}
    differing = sum(int((each != exact[key].to(dtype)).sum()) for key, each in found.items())
    assert differing < 1e-3 * sum(each.numel() for each in found.values())  # Sums in another order round a few apart.


def test_memory_stays_far_below_the_size_of_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "BLOCK", 2**16)
    monkeypatch.setattr("specbuild.models.checkpoint.streaming.BLOCK", 2**16)
    write_checkpoint(tmp_path / "base", vocab_size=2**16)  # Each table has 16 MiB.
    write_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=["lm_head"], use_dora=True, r=1)
    checkpoint = opened(tmp_path / "adapter")
    tracemalloc.start()
    try:
        checkpoint.fetch_weights()
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def test_every_setting_of_peft_is_known():
    known = {*lora_config.LoraConfig.model_fields, *lora_config._WITHOUT_EFFECT, *lora_config._VARIANTS}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == known


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny_target):
    write_adapter(folder := tmp_path_factory.mktemp("plain"), tiny_target, target_modules=["q_proj", "k_proj"])
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        *(({"init_lora_weights": name}, name) for name in ("pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga")),
        *(({key: [1]}, f"sets {key}") for key in lora_config._VARIANTS),
        ({"use_next_year": True}, "'use_next_year' to True"),
        ({"r": 0}, "r = 0"),
        ({"lora_alpha": "much"}, "lora_alpha = 'much'"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"r": 8}, "ranks 4 and 4 for model.layers.0.self_attn.k_proj, but its config implies 8"),
        ({"use_dora": True}, "use_dora = True"),
        ({"target_modules": ["q_proj"]}, "k_proj, which its config does not target"),
        ({"layers_to_transform": [0]}, "layers.1.self_attn.k_proj, which its config does not target"),
        ({"trainable_token_indices": [1]}, "has no rows"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(adapter, changes, words):
    edit_config(adapter, **changes)
    with pytest.raises(RecipeError) as error:
        opened(adapter)
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("model.layers.0.self_attn.q_proj.lora_E", [4], "lora_E"),
        ("model.layers.0.self_attn.v_proj.lora_A.weight", [4, 64], r"has lora_A.weight \[4, 64\] for"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", [4, 96], r"shape \[64, 96\], but its base's is \[64, 64\]"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", [0], "gather the shards"),
        ("score.weight", [2, 64], "changes score.weight, but its base has no such tensor"),
        ("model.embed_tokens.weight", [272, 64], "from 264 to 272 tokens, but holds no lm_head.weight"),
    ],
)
def test_a_tensor_that_fits_nothing_is_named(adapter, name, shape, words):
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": torch.ones(shape)}, path)
    with pytest.raises(RecipeError, match=words):
        opened(adapter)


def test_a_diverged_adapter_leaves_nothing_in_the_cache(adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({key: each * np.nan for key, each in load_file(path).items()}, path)
    with pytest.raises(RecipeError, match=r"k_proj\.weight a NaN"):
        opened(adapter).fetch_weights()
    assert [entry.kind for entry in Cache().summaries()] == ["merged settings"]


def test_square_experts_alone_are_refused_since_either_way_round_would_fit(tmp_path):
    write_model(tmp_path / "base", "qwen3_moe", **MOE)
    write_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=[], target_parameters=EXPERTS[:1])
    with pytest.raises(RecipeError, match="which way round"):
        opened(tmp_path / "adapter")


def test_a_quantized_base_is_refused_and_base_names_the_original(adapter, tiny_target, tmp_path):
    four_bits = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    write_checkpoint(tmp_path / "bnb", weights=False, quantization_config=four_bits)
    edit_config(adapter, base_model_name_or_path=str(tmp_path / "bnb"))
    with pytest.raises(RecipeError, match=r"quantized with bitsandbytes \(4 bits\).*`base`"):
        opened(adapter)
    assert opened(adapter, base=str(tiny_target)).fetch_weights()


def test_pickles_are_refused_on_either_side(adapter, tmp_path):
    base = write_checkpoint(tmp_path / "old", weights=False)
    (base / "model.safetensors").rename(base / "pytorch_model.bin")
    with pytest.raises(RecipeError, match="weights are pickles"):
        opened(adapter, base=str(base))
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(RecipeError, match="A pickle is not read"):
        opened(adapter)
