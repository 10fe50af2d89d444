"""Which backend takes which checkpoint. A refusal names the cause, and the backends that do take it."""

import json
import re

import pytest

from specbuild.models.config import FAMILIES
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe
from support.machines import GpuMachine

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(kind="float", weights="channel", inputs="token"):
    group = {"weights": {"type": kind, "num_bits": 8, "strategy": weights}, "input_activations": {"strategy": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def check(tmp_path, backend, family, config=None, spec=None, status=0, **keys):
    name = FAMILIES[family].class_name if family in FAMILIES else f"{family.title().replace('_', '')}ForCausalLM"
    config = {"model_type": family, "architectures": [name], "head_dim": 16, **(config or {})}
    model = {"model": str(write_checkpoint(tmp_path / "model", weights=False, **config)), **(spec or {})}
    return cli("check", write_recipe(tmp_path, model, backend=backend, **{"gpu": "H100", **keys}), status=status).stdout


@pytest.mark.parametrize(
    ("backend", "family", "config", "cause", "takers"),
    [
        ("cpu", "mixtral", {}, "is a MixtralForCausalLM", "tensorrt llmapi torch"),
        ("cpu", "llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate = False", "torch"),
        ("tensorrt", "gpt_oss", {}, "is a GptOssForCausalLM", "llmapi torch"),
        ("tensorrt", "llama", {"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor = 1.0", "torch"),
        ("tensorrt", "llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate = False", "torch"),
        ("tensorrt", "llama", {"rope_scaling": YARN | {"mscale": 0.7}}, "mscale = 0.7", "torch"),
        ("tensorrt", "granite", {"mlp_bias": True}, "mlp_bias", "torch"),
        ("tensorrt", "qwen2_moe", {**EXPERTS, "mlp_only_layers": [0]}, "mlp_only_layers = [0]", "torch"),
        ("tensorrt", "qwen2_moe", {**EXPERTS, "decoder_sparse_step": 2}, "decoder_sparse_step = 2", "torch"),
        ("tensorrt", "qwen2_moe", {**EXPERTS, "qkv_bias": False}, "qkv_bias = false", "llmapi torch"),
        ("tensorrt", "gemma2", {"tie_word_embeddings": False}, "a head of its own", "torch"),
        ("tensorrt", "gemma2", {"rope_scaling": {"type": "linear", "factor": 2}}, "of type linear", "torch"),
        ("tensorrt", "gemma2", {"hidden_activation": "silu"}, "hidden_activation = silu", "torch"),
        (
            "tensorrt",
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention"]},
            "no regular pattern",
            "llmapi torch cpu",
        ),
        ("tensorrt", "phi3", {"rope_scaling": LONGROPE}, "max_position_embeddings = 32768", "llmapi torch cpu"),
        ("tensorrt", "phi3", {"head_dim": 32}, "head_dim = 32", "llmapi torch cpu"),
        ("tensorrt", "llama", {"quantization_config": GPTQ | {"desc_act": True}}, "desc_act = True", "torch"),
        ("tensorrt", "llama", {"quantization_config": GPTQ | {"bits": 8}}, "bits = 8", "torch"),
        ("tensorrt", "mixtral", {"quantization_config": GPTQ}, "gptq (4 bits)", "torch"),
        ("tensorrt", "qwen3", {"quantization_config": BLOCKS}, "fp8 (8 bits)", "llmapi torch"),
        ("tensorrt", "phi3", {"quantization_config": {"quant_algo": "FP8"}}, "Model Optimizer (FP8)", "llmapi"),
        (
            "tensorrt",
            "llama",
            {"quantization_config": {"quant_algo": "FP8", "ignore": ["lm_head", "model.layers.0*"]}},
            "model.layers.0* left out",
            "llmapi",
        ),
        ("llmapi", "gemma2", {}, "is a Gemma2ForCausalLM, which the LLM API lacks", "tensorrt torch"),
        ("llmapi", "granite", {}, "is a GraniteForCausalLM, which the LLM API lacks", "tensorrt torch"),
        ("llmapi", "cohere", {}, "is a CohereForCausalLM, which the LLM API lacks", "torch"),
        ("llmapi", "qwen3", {"rope_scaling": YARN}, "rope_scaling of type yarn", "tensorrt torch cpu"),
        ("llmapi", "llama", {"hidden_act": "gelu"}, "hidden_act = gelu", "torch"),
        ("llmapi", "gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping", "tensorrt torch cpu"),
        ("llmapi", "qwen3_moe", EXPERTS, "norm_topk_prob = False", "tensorrt torch"),
        ("llmapi", "qwen2", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear", "tensorrt torch cpu"),
        ("llmapi", "llama", {"quantization_config": GPTQ}, "quantized by gptq", "tensorrt torch"),
        ("llmapi", "llama", {"quantization_config": compressed("int")}, "compressed-tensors (8 bits)", "torch"),
        ("llmapi", "llama", {"quantization_config": compressed(weights="tensor")}, "compressed-tensors", "torch"),
        ("llmapi", "llama", {"quantization_config": BLOCKS | {"weight_block_size": [64, 64]}}, "by fp8", "torch"),
        ("torch", "unheard_of", {}, "does not load as a language model", ""),
    ],
)
def test_a_refusal_names_the_backends_that_take_the_model(tmp_path, backend, family, config, cause, takers):
    (line,) = (line for line in check(tmp_path, backend, family, config, status=1).splitlines() if cause in line)
    assert line.startswith("Error: ")
    named = re.findall(r"`backend: (\w+)`", line)
    assert [name for name in named if name != "vllm"] == takers.split()
    assert bool(named) != line.endswith("No other backend runs it as it is.")
    check(tmp_path, "vllm", family, config, status=int("vllm" not in named))


@pytest.mark.parametrize(
    ("backend", "family", "config", "spec", "words"),
    [
        ("tensorrt", "phi3", {}, {"tensor_parallel": 2}, "wrongly. Use one GPU. On several, `backend: llmapi`"),
        ("tensorrt", "phi3", {}, {"quantization": "int8"}, "Use one of none, fp8"),
        ("tensorrt", "gemma2", {}, {"tensor_parallel": 4}, "Use one of 1, 2."),
        ("tensorrt", "llama", {"quantization_config": GPTQ}, {"quantization": "int8"}, "already quantized by gptq"),
        ("tensorrt", "llama", {"quantization_config": GPTQ}, {"tensor_parallel": 2}, "multiples of 64"),
        ("tensorrt", "llama", {}, {"tensor_parallel": 2, "expert_parallel": 2}, "has no experts"),
        ("tensorrt", "mixtral", {"num_local_experts": 6}, {"tensor_parallel": 4, "expert_parallel": 4}, "one of 1, 2,"),
        ("llmapi", "mixtral", {"num_local_experts": 6}, {"expert_parallel": 2}, "Use one of 1, or"),
        (
            "tensorrt",
            "mixtral",
            {"num_local_experts": 4},
            {"tensor_parallel": 2, "expert_parallel": 2, "quantization": "fp8"},
            "does not calibrate with expert_parallel",
        ),
        ("tensorrt", "phi3", {"sliding_window": 2047}, {}, "Set max_seq_len to 2047 or less"),
        ("llmapi", "phi3", {"rope_scaling": LONGROPE}, {"max_seq_len": 8192}, "would change them for every request"),
        ("llmapi", "llama", {"quantization_config": {"quant_algo": "W4A8_NVFP4_FP8"}}, {}, "needs Blackwell"),
        ("tensorrt", "llama", {"quantization_config": {"quant_algo": "NVFP4"}}, {}, "Name the original checkpoint"),
        ("llmapi", "mistral", {"sliding_window": 1024}, {}, "which the LLM API would not apply"),
        (
            "tensorrt",
            "phi3",
            {"rope_scaling": LONGROPE | {"type": "su"}, "max_position_embeddings": 131072},
            {"max_seq_len": 8192},
            "changes its rotary frequencies once a batch passes 4096",
        ),
    ],
)
def test_what_the_recipe_asks_of_a_family_is_checked(tmp_path, backend, family, config, spec, words):
    assert words in check(tmp_path, backend, family, config, spec, status=1)


@pytest.mark.parametrize(
    ("family", "stored", "name"),
    [
        ("gpt_oss", {"quant_method": "mxfp4"}, "mxfp4"),
        ("qwen3", BLOCKS, "fp8"),
        ("llama", compressed(), "fp8"),
        ("llama", {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "awq"),
    ],
)
def test_the_llm_api_takes_the_quantized_formats_that_it_loads(tmp_path, family, stored, name):
    assert f"quantization {name}," in check(tmp_path, "llmapi", family, {"quantization_config": stored})


def test_an_export_that_is_described_only_in_its_config_gets_the_file_that_the_llm_api_reads(tmp_path):
    stored = {"quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 8}, "ignore": ["lm_head"]}
    check(tmp_path, "llmapi", "llama", {"quantization_config": stored})
    cli("build", tmp_path / "recipe.yaml", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/tiny/1/target/hf_quant_config.json").read_text()) == {
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    }


def test_an_installed_release_is_asked_for_its_own_registry(tmp_path):
    with GpuMachine(tmp_path / "machine", "1.4.0").active() as machine:
        models = machine.folder / "site/tensorrt_llm/_torch/models"
        models.mkdir(parents=True)
        (models / "modeling_cohere.py").write_text('@register_auto_model("CohereForCausalLM")\nclass Model: ...\n')
        assert "It can be built" in check(tmp_path, "llmapi", "cohere")
        assert "lacks in TensorRT-LLM 1.4.0" in check(tmp_path, "llmapi", "llama", status=1)


@pytest.mark.parametrize("backend", ["torch", "tensorrt", "llmapi", "cpu"])
def test_yarn_gives_the_scaled_context(tmp_path, backend):
    config = {"rope_scaling": YARN, "max_position_embeddings": 32768}
    assert "up to 131072 of context" in check(tmp_path, backend, "llama", config, {"max_seq_len": 131072})
    assert "is 131072 tokens" in check(tmp_path, backend, "llama", config, {"max_seq_len": 131073}, status=1)


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "pip install"),
        ({"quant_method": "a-new-method"}, "a-new-method"),
    ],
)
def test_a_quantized_checkpoint_that_would_not_load_on_torch_fails_its_check(tmp_path, stored, words):
    said = check(tmp_path, "torch", "llama", {"quantization_config": stored}, status=1)
    assert re.search(f"Error: .*which transformers cannot load here: .*{words}", said)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rms_norm_eps", None),
        ("llama", "rope_theta", "5e5"),
        ("llama", "rope_scaling", "linear"),
        ("granite", "attention_multiplier", None),
        ("mistral", "sliding_window", "4096"),
        ("gemma3_text", "sliding_window_pattern", "LLLG"),
        ("phi3", "original_max_position_embeddings", "4096"),
        ("gpt_oss", "layer_types", 2),
    ],
)
def test_a_config_value_of_the_wrong_type_is_named(tmp_path, family, key, value):
    model = write_checkpoint(tmp_path / "model", weights=False, model_type=family, **{key: value})
    said = cli("check", write_recipe(tmp_path, model, backend="tensorrt"), status=2).stderr
    assert f"{key} is {value!r} in the config.json of {model}; it must be" in said
