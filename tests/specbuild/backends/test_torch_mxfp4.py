"""gpt-oss on the torch backend. It is published in MXFP4, with a config that names no dtype."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from specbuild import LocalClient
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends.torch.checkpoint import read_causal_lm
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.current_models import write_current
from support.families import greedy_tokens

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
GPT_OSS_20B = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "vocab_size": 201088, "head_dim": 64}
GPT_OSS_20B |= {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "num_local_experts": 32}
GPT_OSS_20B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "torch_dtype": None, "quantization_config": MXFP4}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def planned(folder, gpu, **target):
    """The findings' text, the weights in GiB, and the settings that the loader would get."""
    build = Build(parse_recipe({"backend": "torch", "gpu": gpu, "target": {"model": str(folder), **target}}))
    said = "\n".join(finding.labelled for finding in build.findings())
    return said, build.builder.footprint()[0].weights / 2**30, build.builder.settings(build.plan.target)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_gpt_oss_20b_fits_an_h100_without_the_hub_and_a_small_gpu_with_it(tmp_path, monkeypatch, has_kernels):
    monkeypatch.setattr("specbuild.backends.torch.support.find_spec", lambda name: has_kernels or name == "torch")
    write_checkpoint(tmp_path, weights=False, **GPT_OSS_20B)
    said, gib, settings = planned(tmp_path, "H100")
    assert not re.search("Error|Warning", said)
    assert (gib, settings["expand_mxfp4"]) == (pytest.approx(20.9e9 * 2 / 2**30, rel=0.01), True)
    said, gib, settings = planned(tmp_path, "L4")
    assert (gib < 14, "Error" not in said, settings["expand_mxfp4"]) == (has_kernels, has_kernels, False)
    assert ("downloads kernels from the hub" if has_kernels else "With the packages triton and kernels") in said


def test_a_model_that_does_not_fit_in_float32_is_told_of_dtype(tmp_path):
    write_checkpoint(tmp_path, weights=False, **GPT_OSS_20B | {"quantization_config": None, "torch_dtype": "float32"})
    assert re.search("Error: Not even one.*\n.*Set target.dtype to bfloat16", planned(tmp_path, "H100")[0])
    assert not re.search("Error|dtype", planned(tmp_path, "H100", dtype="bfloat16")[0])


def loaded_as_on_a_gpu(folder, quantization):
    """On a GPU, `auto` reaches transformers. On the CPU it would have become float32."""
    entry = EngineEntry("tiny", None, ".", quantization, 264, 64, settings=planned(folder, "H100")[2])
    return read_causal_lm(folder, entry, "auto", {"device_map": {"": "cpu"}})


def without_dtype(folder, **keys):
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if "dtype" not in key}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_without_a_dtype_in_the_config_the_plan_and_the_loader_both_follow_the_weights(tmp_path, dtype):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    save_file({name: tensor.to(dtype) for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    without_dtype(tmp_path)
    loaded = sum(each.nbytes for each in loaded_as_on_a_gpu(tmp_path, "none").parameters())
    assert planned(tmp_path, "H100")[1] * 2**30 == pytest.approx(loaded, rel=0.01)


def test_packed_experts_are_expanded_without_the_hub_and_answer_as_their_values_do(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("It asked."))
    model, tensors = write_current(tmp_path, "gpt-oss"), load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)  # powers of two, with a bias of 127
        tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        values = FP4[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
        model.get_parameter(name).copy_(values.flatten(2).transpose(1, 2))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    without_dtype(tmp_path, quantization_config=MXFP4)

    with LocalClient({"backend": "torch", "target": {"model": str(tmp_path), "device": "cpu"}}) as client:
        found = client.generate("Hello", max_tokens=8, end_id=-1).token_ids
    assert found == greedy_tokens(model, byte_tokenizer().encode("Hello").ids, 8)
    assert {each.dtype for each in loaded_as_on_a_gpu(tmp_path, "mxfp4").parameters()} == {torch.bfloat16}
