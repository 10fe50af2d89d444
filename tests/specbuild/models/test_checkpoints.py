"""Checkpoints as people have them: in either spelling, with old tokenizers, stray buffers and vision towers."""

import json
import sys

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from sentencepiece import sentencepiece_model_pb2

from specbuild import LocalClient
from specbuild.models.config import normalize_config
from specserve.launch.integrity import check_files
from specserve.runtime.api.manifest import Manifest
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.commands import build_repository, cli, write_recipe
from support.families import FAMILIES, VISION, family_config, greedy_tokens, write_family

LINEAR = {"rope_type": "linear", "factor": 2.0}
PROMPT = "Once upon a time"


def saved(config):
    return json.loads(config.to_json_string())


def ask(tmp_path, model, prompt=PROMPT, **keys):
    with LocalClient(write_recipe(tmp_path, model, limits={"max_seq_len": 64}, **keys)) as client:
        return client.generate(prompt, max_tokens=6, end_id=-1)


@pytest.mark.parametrize(
    ("family", "changes", "older"),
    [
        ("llama", {"rope_parameters": {"rope_theta": 1e5}}, {"rope_theta": 1e5, "rope_scaling": None}),
        ("llama", {"rope_parameters": LINEAR | {"rope_theta": 5e5}}, {"rope_theta": 5e5, "rope_scaling": LINEAR}),
        (
            "qwen3",
            {},
            {
                "max_position_embeddings": 128,
                "rope_scaling": {
                    "type": "yarn",
                    "rope_type": "yarn",
                    "factor": 4,
                    "original_max_position_embeddings": 32,
                },
            },
        ),
        ("qwen3_moe", {}, {"num_experts": 4}),
        (
            "gemma3_text",
            {},
            {
                "rope_theta": 700,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "rope_parameters": None,
            },
        ),
        (
            "phi3",
            {},
            {
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [9] * 4},
            },
        ),
        (
            "gpt_neox",
            {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 500, "rotary_pct": 0.5},
        ),
    ],
)
def test_a_config_of_transformers_5_gets_the_keys_that_older_loaders_read(family, changes, older):
    settled = normalize_config(saved(family_config(family, **changes)), "model")
    assert {key: settled.get(key) for key in older} == older
    assert normalize_config(settled, "model") == settled


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_neox", "gpt_oss", "olmo3", "phi", "gpt2"])
def test_transformers_5_reads_the_same_rope_from_a_settled_config(family):
    def rope(config):
        found = getattr(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))), "rope_parameters", {})
        return {key: value for key, value in found.items() if key != "type"}

    stored = saved(family_config(family))
    assert rope(normalize_config(stored, "model")) == rope(stored)


def test_a_nested_config_is_settled_and_an_older_one_is_left_alone():
    nested = {"model_type": "mistral3", "text_config": {"rope_parameters": {"rope_theta": 1e9}}}
    assert normalize_config(nested, "model")["text_config"]["rope_theta"] == 1e9
    older = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LINEAR}
    assert normalize_config(older, "model") == older


@pytest.mark.parametrize("backend", ["torch", "llmapi"])
def test_a_repository_holds_the_settled_config_even_around_a_folder_that_does_not(tmp_path, backend):
    model = write_checkpoint(tmp_path / "model", rope_parameters=LINEAR | {"rope_theta": 5e5})
    before = (model / "config.json").read_text()
    built = build_repository(tmp_path, model, backend=backend)
    cli("repo", tmp_path / "recipe.yaml", "--target-engine", model, "--out", tmp_path / "around")
    for repository in (built, tmp_path / "around"):
        config = json.loads((repository / "tiny/1/target/config.json").read_text())
        assert (config["rope_theta"], config["rope_scaling"]) == (5e5, LINEAR)
        check_files(repository, Manifest.read(repository), checksums=True)
    assert (model / "config.json").read_text() == before


def test_a_checkpoint_with_only_a_sentencepiece_model_answers(tmp_path, monkeypatch):
    pieces = sentencepiece_model_pb2.ModelProto()
    pieces.trainer_spec.model_type, pieces.trainer_spec.byte_fallback = pieces.trainer_spec.BPE, True
    pieces.normalizer_spec.name = "identity"
    kinds = pieces.SentencePiece
    for kind, texts in (
        (kinds.UNKNOWN, ["<unk>"]),
        (kinds.CONTROL, ["<s>", "</s>"]),
        (kinds.BYTE, [f"<0x{byte:02X}>" for byte in range(256)]),
        (kinds.NORMAL, ["▁x", "▁", "x"]),
    ):
        for text in texts:
            pieces.pieces.add(piece=text, type=kind)
    model = write_checkpoint(tmp_path / "model")
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_bytes(pieces.SerializeToString())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sentencepiece", None)
        assert "needs sentencepiece. In a clone" in cli("check", write_recipe(tmp_path, model), status=2).stderr
    assert ask(tmp_path, model, "x x x").usage.prompt_tokens == 3


def test_saved_buffers_are_ignored(tmp_path, tiny_target):
    file = write_checkpoint(tmp_path / "model") / "model.safetensors"
    names = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "bias", "masked_bias")
    buffers = {f"model.layers.0.self_attn.{name}": np.ones(8, np.float32) for name in names}
    save_file(load_file(file) | buffers | {"model.position_ids": np.arange(8)}, file)
    assert ask(tmp_path, file.parent).token_ids == ask(tmp_path, tiny_target).token_ids


def test_mistral_3_answers_on_torch(tmp_path):
    text, vision = family_config("mistral", sliding_window=None).to_dict(), VISION | {"model_type": "pixtral"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, image_token_index=263)
    model = write_family(tmp_path / "model", config, transformers.AutoModelForImageTextToText)
    expected = greedy_tokens(model, byte_tokenizer().encode(PROMPT).ids, 6)
    assert ask(tmp_path, tmp_path / "model", backend="torch").token_ids == expected
