"""Each family as an engine, and checkpoints that are already quantized, against a converter as odd as upstream's."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from google.protobuf import text_format
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from specbuild.store.templates import read_config
from specserve import Client
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.engine.runner import Segment
from standins.engines import open_engine
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.commands import build_repository, cli, serving, write_recipe
from support.families import FAMILIES, VISION, family_config, greedy_tokens, write_family
from support.machines import H100

TOKENS = np.random.default_rng(0).integers(0, 256, 100).tolist()
KEYS = {"backend": "tensorrt", "limits": {"max_seq_len": 120, "max_batch_size": 2}}


def parameters_of(repository, role="target"):
    config = text_format.Parse((repository / f"tiny_{role}/config.pbtxt").read_text(), type(read_config("engine"))())
    return {key: value.string_value for key, value in config.parameters.items()}


def engine_config(repository):
    return json.loads((repository / "tiny_target/1/config.json").read_text())["pretrained_config"]


def engine_logits(repository):
    windows = parameters_of(repository).get("max_attention_window_size")
    windows = windows and [int(size) for size in windows.split(",")]
    engine = open_engine(repository / "tiny_target/1", repository.parent / "unpacked", 2, windows)
    return engine.forward([Segment(0, 0, TOKENS, len(TOKENS))])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_computes_what_transformers_does(machine, tmp_path, family):
    # The stand-in's engines run on transformers' default attention, which has no cap on the scores.
    uncapped = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    model = write_family(tmp_path / "model", family_config(family, **uncapped))
    repository = build_repository(tmp_path, tmp_path / "model", **KEYS)
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(engine_logits(repository), expected, atol=2e-3)
    assert engine_config(repository)["dtype"] == ("bfloat16" if "gemma" in family else "float16")


def test_gemma_3_with_a_vision_tower_is_served_past_its_window(machine, tmp_path, tiny_draft):
    config = transformers.Gemma3Config(
        text_config=family_config("gemma3_text").to_dict(), vision_config=VISION, mm_tokens_per_image=4
    )
    model, prompt = write_family(tmp_path / "model", config), "A prompt that is longer than the window"
    repository = build_repository(tmp_path, tmp_path / "model", tiny_draft, **KEYS)
    target, draft = (parameters_of(repository, role) for role in ("target", "draft"))
    assert target["max_attention_window_size"] == "8,8,128"
    assert float(target["kv_cache_free_gpu_mem_fraction"]) < 0.01 < float(draft["kv_cache_free_gpu_mem_fraction"])
    with serving(repository) as server, Client(server.url) as client:
        reply = client.generate(prompt, max_tokens=12, end_id=-1, draft_tokens=3)
    assert reply.token_ids == greedy_tokens(model, byte_tokenizer().encode(prompt).ids, 12)
    assert reply.speculation.drafted

    machine.fit(version="1.1.0")
    refusal = cli("build", tmp_path / "recipe.yaml", "--out", tmp_path / "older", status=1).stderr
    assert "use 1.2.1, or a max_seq_len of 8 or less" in refusal


def test_experts_are_dealt_out_and_an_engine_from_elsewhere_must_route_them_right(machine, tmp_path):
    machine.fit(gpus=[H100] * 4)
    write_family(tmp_path / "model", "qwen3_moe")
    recipe = write_recipe(
        tmp_path, {"model": str(tmp_path / "model"), "gpus": [0, 1, 2, 3], "expert_parallel": 2}, **KEYS
    )
    steps = cli("engines", recipe, "--out", tmp_path / "engines", "--dry-run").stdout
    assert '{"moe.normalization_mode": 1}' in steps
    cli("engines", recipe, "--out", tmp_path / "engines")
    file = tmp_path / "engines/target/config.json"
    engine = json.loads(file.read_text())
    assert engine["pretrained_config"]["mapping"] == {"world_size": 4, "tp_size": 4, "pp_size": 1, "moe_ep_size": 2}

    adopt = ["repo", recipe, "--target-engine", file.parent, "--out", tmp_path / "repo"]
    cli(*adopt)
    engine["pretrained_config"]["moe"]["normalization_mode"] = 0  # as upstream's own script leaves it
    file.write_text(json.dumps(engine))
    assert "moe.normalization_mode is 0, but must be 1" in cli(*adopt, status=2).stderr


@pytest.fixture
def fp8_export(tmp_path):
    """As Model Optimizer writes one. Its config.json says nothing of the quantization."""
    folder = write_checkpoint(tmp_path / "export", torch_dtype="bfloat16")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (tensors[name] * 256).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale"] = np.array(1 / 256, np.float32)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder


def test_a_model_optimizer_export_is_used_as_it_is(machine, tmp_path, fp8_export, tiny_target):
    repository = build_repository(tmp_path, fp8_export, **KEYS)
    assert engine_config(repository)["quantization"] == {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    assert [call["route"] for call in machine.calls("convert")] == ["from_hugging_face"]
    assert Manifest.read(repository).target.quantization == "fp8"
    original = transformers.AutoModelForCausalLM.from_pretrained(tiny_target)(torch.tensor([TOKENS])).logits[0]
    assert np.corrcoef(engine_logits(repository).ravel(), original.detach().ravel())[0, 1] > 0.98
    cli("repo", tmp_path / "recipe.yaml", "--target-engine", repository / "tiny_target/1", "--out", tmp_path / "again")

    assert "A10 is SM 86" in cli("check", tmp_path / "recipe.yaml", "--gpu", "A10", status=1).stdout
    for backend in ("cpu", "torch"):
        said = cli("check", tmp_path / "recipe.yaml", "--backend", backend, status=1).stdout
        assert re.search(r"Model Optimizer \(FP8\).* `backend: tensorrt` or `backend: llmapi`.* runs it", said)


def test_quantized_weights_that_no_file_declares_are_refused(machine, tmp_path, fp8_export):
    (fp8_export / "hf_quant_config.json").unlink()
    assert "no file that says how" in cli("check", write_recipe(tmp_path, fp8_export, **KEYS), status=1).stdout
    tensors = deserialize((fp8_export / "model.safetensors").read_bytes())
    kinds = {"F32": np.float32, "F8_E4M3": ml_dtypes.float8_e4m3fn}
    unscaled = {
        name: np.frombuffer(each["data"], kinds[each["dtype"]]).reshape(each["shape"])
        for name, each in tensors
        if not name.endswith("_scale")
    }
    save_file(unscaled, fp8_export / "model.safetensors")
    said = cli("build", write_recipe(tmp_path, fp8_export, **KEYS), "--out", tmp_path / "out", status=2).stderr
    assert "is F8_E4M3, but the converter would read it as 16-bit floats" in said


def test_a_layer_that_the_converter_would_make_up_is_refused(machine, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    said = cli("build", write_recipe(tmp_path, model, **KEYS), "--out", tmp_path / "out", status=2).stderr
    assert "has num_hidden_layers = 3, but tensors for 2" in said


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_autoawq_and_gptq_checkpoints_are_read_by_their_own_packing(machine, tmp_path, method):
    model = write_checkpoint(
        tmp_path / "model", quantization_config={"quant_method": method, "bits": 4, "group_size": 64}
    )
    repository = build_repository(tmp_path, model, **KEYS)
    assert [call["packing"] for call in machine.calls("convert")] == [[method, 64]]
    assert engine_config(repository)["quantization"]["quant_algo"] == "W4A16_GPTQ"
    assert Manifest.read(repository).target.quantization == method
