"""Checkpoints as other trainers and savers write them. A backend loads each as transformers would, or says why not."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from specbuild import LocalClient
from specbuild.backends.support import check_support
from specbuild.models.config import FAMILIES
from specbuild.models.plan import make_plan
from specbuild.models.stored_tensors import stored_shapes
from specbuild.models.tensor_shapes import MIXTURES, expected_shapes
from specbuild.recipe import parse_recipe
from specbuild.store.cache import Cache
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.torch.checkpoint import ModelError
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.commands import SPECSERVE, write_recipe
from support.families import family_config, greedy_tokens, write_family
from support.hub import running_hub
from support.transformers_models import load

pytestmark = pytest.mark.slow

PROMPT = "Some words"
EMBEDDINGS = "model.embed_tokens.weight"


def recipe(folder, backend):
    return {"backend": backend, "target": {"model": str(folder)}, "limits": {"max_seq_len": 64, "max_batch_size": 1}}


def target(folder, backend="torch"):
    return make_plan(parse_recipe(recipe(folder, backend)), Cache()).target


def refusal(folder, backend):
    return " ".join(f"{each.message} {each.fix}" for each in check_support(target(folder, backend), backend))


def answer(folder, backend):
    with LocalClient(recipe(folder, backend)) as client:
        return client.generate(PROMPT, max_tokens=4, end_id=-1).token_ids


def resaved(source, folder, rename=lambda name: name, add=(), **config):
    """A copy with other names and keys. A tensor whose new name is None is left out."""
    shutil.copytree(source, folder)
    tensors = {rename(name): tensor for name, tensor in load_file(source / "model.safetensors").items()}
    tensors.pop(None, None)
    save_file(tensors | dict(add), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def written(folder, config):
    return folder, greedy_tokens(write_family(folder, config), byte_tokenizer().encode(PROMPT).ids, 4)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return written(tmp_path_factory.mktemp("tied"), family_config("llama", tie_word_embeddings=True))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A family whose tensors only transformers knows."""
    config = family_config("gpt_oss", head_dim=16, num_local_experts=4, num_experts_per_tok=2)
    return written(tmp_path_factory.mktemp("gpt-oss"), config)


@pytest.mark.parametrize(
    ("rename", "cause", "readers"),
    [
        (lambda name: name.replace(EMBEDDINGS, "lm_head.weight"), "only as lm_head.weight", "tensorrt torch cpu"),
        (lambda name: f"module.{name}", "its prefix in names such as 'module.model", "torch cpu"),
        (lambda name: f"module._orig_mod.{name}", "trainer's wrapper", "torch cpu"),
        (lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp"), "trainer's wrapper", "torch cpu"),
        (lambda name: name.removeprefix("model."), "has no prefix", "torch cpu"),
        (lambda name: f"model.{name}", "has the prefix 'model.model.'", "torch cpu"),
        (lambda name: f"student.{name}", "'student.model.", "cpu"),
    ],
)
def test_other_names_are_loaded_or_named_as_the_cause(tmp_path, tied, rename, cause, readers):
    folder, readers = resaved(tied[0], tmp_path / "model", rename), readers.split()
    for backend in BACKENDS:
        if backend not in readers:
            assert cause in (said := refusal(folder, backend))
            assert re.findall(r"`backend: (\w+)`", said) == readers
        elif BACKENDS[backend].in_process:
            assert answer(folder, backend) == tied[1]
        else:
            assert not refusal(folder, backend)


@pytest.mark.parametrize("form", ["safetensors", "shards", "pickle"])
def test_a_wrappers_prefix_is_taken_off_any_model_on_torch(tmp_path, gpt_oss, form):
    folder = resaved(gpt_oss[0], tmp_path / "model", lambda name: f"_orig_mod.{name}")
    assert "trainer's wrapper" in refusal(folder, "vllm")
    tensors = load_file(file := folder / "model.safetensors")
    if form == "pickle":
        torch.save(tensors, folder / "pytorch_model.bin")
        file.unlink()
    elif form == "shards":
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, file.rename(folder / "part.safetensors").name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert answer(folder, "torch") == gpt_oss[1]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 4}, "has num_hidden_layers = 4, but tensors for 2"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight, and tie_word_embeddings is not true"),
        ({"vocab_size": 272}, r"embed_tokens.weight' in the shape \[264, 64\], where its config means \[272, 64\]"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' in the shape \[32, 64\]"),
        ({"intermediate_size": 128}, r"gate_proj.weight' in the shape \[96, 64\]"),
        ({"num_hidden_layers": 1, "layer_types": ["full_attention"] * 2}, "= 1, but 2 layer_types"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_every_backend_refuses_a_config_that_its_tensors_do_not_fill(tmp_path, tied, config, cause):
    folder = resaved(tied[0], tmp_path / "model", **config)
    for backend in BACKENDS:
        assert re.search(f"{cause}.*No other backend runs it", refusal(folder, backend))


@pytest.mark.parametrize(
    ("changes", "cause", "backends"),
    [
        ({"num_hidden_layers": 4, "layer_types": None}, "= 4, but tensors for 2", "torch llmapi vllm"),
        ({"vocab_size": 272}, "but embeddings for 264 tokens", "torch llmapi vllm"),
        ({"rename": lambda name: None if "lm_head" in name else name}, "no tensor lm_head", "torch llmapi vllm"),
        ({"add": {"x.up_proj.weight_scale": torch.ones(1)}}, "no file that says how", "torch llmapi vllm"),
        ({"num_local_experts": 8}, r"in the shape \[4, .* where its config means \[8, ", "torch"),
        ({"rename": lambda name: name.replace("sinks", "sink")}, "lacks 2 of .*sinks, and has others .*sink'", "torch"),
        ({"num_local_experts": "four"}, "has a config that transformers .* refuses", "torch"),
    ],
)
def test_the_tensors_of_other_families_are_compared_too(tmp_path, gpt_oss, changes, cause, backends):
    folder = resaved(gpt_oss[0], tmp_path / "model", **changes)
    for backend in backends.split():
        assert re.search(cause, refusal(folder, backend))


@pytest.mark.parametrize(
    ("config", "cause"), [({"hidden_act": "swiglu"}, "swiglu"), ({"rope_scaling": {"rope_type": "llama3"}}, "factor")]
)
def test_torch_refuses_a_llama_that_transformers_cannot_make(tmp_path, tied, config, cause):
    folder = resaved(tied[0], tmp_path / "model", **config)
    assert re.search(f"transformers.*{cause}", refusal(folder, "torch"))
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_a_pickle_in_a_folder_is_compared_with_its_config(tmp_path, tied):
    folder = resaved(tied[0], tmp_path / "model", num_hidden_layers=3)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "lacks 9 of the tensors that transformers needs, such as model.layers.2." in refusal(folder, "torch")


def test_a_trainers_value_head_is_left_out_as_in_transformers_or_named(tmp_path, tied):
    folder = resaved(tied[0], tmp_path / "model", add={"v_head.summary.weight": torch.ones(1, 64)})
    for backend in ("cpu", "vllm"):
        assert re.search("such as 'v_head.summary.weight'.*`backend: torch`", refusal(folder, backend))
    assert answer(folder, "torch") == tied[1]


def test_experts_that_were_saved_as_one_stack_are_refused_where_they_are_not_read(tmp_path):
    model = write_family(tmp_path, "qwen3_moe")
    assert not refusal(tmp_path, "tensorrt")
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    assert re.search("experts.gate_up_proj'.*`backend: torch`", refusal(tmp_path, "tensorrt"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_expected_tensors_are_those_that_transformers_saves(tmp_path, family):
    biases = {"attention_bias": True, "mlp_bias": True} if family in ("llama", "granite") else {}
    write_family(tmp_path, family_config(family, tie_word_embeddings=False, **biases))
    model = target(tmp_path)
    stored = stored_shapes(model.checkpoint)
    experts = {name for name in stored if family in MIXTURES and re.search(r"\.(mlp|block_sparse_moe)\.", name)}
    assert expected_shapes(model) == {name: stored[name] for name in stored.keys() - experts}


@pytest.mark.parametrize(
    ("shards", "config", "cause"),
    [(2, {"vocab_size": 272}, "in the shape"), (20, {"num_hidden_layers": 3}, "tensors for 2")],
)
def test_on_the_hub_the_headers_or_only_the_index_are_read(tmp_path, shards, config, cause):
    file = write_checkpoint(tmp_path / "model", shards=shards) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with running_hub() as hub:
        hub.publish("org/model", file.parent)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        command = [*SPECSERVE, "check", write_recipe(tmp_path, "org/model")]
        assert cause in subprocess.run(command, env=variables, capture_output=True, text=True).stdout
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"architectures": ["DeciLMForCausalLM"], "num_hidden_layers": 3, "block_configs": [{}] * 3}, {}),
        ({"architectures": ["MolmoForCausalLM"]}, {"lm_head.weight": "model.transformer.ff_out.weight"}),
        ({"architectures": ["Molmo2ForConditionalGeneration"]}, {EMBEDDINGS: "model.transformer.wte.embedding"}),
    ],
)
def test_a_layer_that_stores_nothing_and_other_names_for_the_tables_are_no_faults(tmp_path, config, names):
    folder = write_checkpoint(tmp_path / "model", model_type="other", tie_word_embeddings=False)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    tensors = load_file(folder / "model.safetensors")
    save_file({names.get(name, name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert list(check_support(target(folder, "vllm"), "vllm")) == []
