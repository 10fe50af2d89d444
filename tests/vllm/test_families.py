"""Each current family, with its own drafter, on the real vLLM. docs/status.md repeats `RAN` and `NOT_RUN`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from specserve import Client
from support.adapters import edit_config
from support.current_models import CURRENT, write_assistant, write_current
from support.families import greedy_tokens
from support.vllm import TESTS, build_for_vllm, needs_vllm, serving_vllm
from support.vllm_engines import case, run_cases

pytestmark = needs_vllm

NOT_RUN = {"deepseek-v4": "vLLM has no MTP head for it on a CPU, and its attention needs compiled FP8 kernels."}
# GLM-5 runs without its indexer, which in these short contexts would choose every token.
RAN = [family for family in CURRENT if family not in NOT_RUN]
HEADS = {
    "qwen3.5": "Qwen3_5MTP",
    "qwen3.5-moe": "Qwen3_5MoeMTP",
    "nemotron-3": "NemotronHMTPModel",
    "glm-5": "DeepseekV32MTPModel",
    "deepseek-v4": "DeepSeekV4MTPModel",
    "gemma-4": "Gemma4MTPModel",
}
COUNT, LIMITS = 12, {"max_seq_len": 512}
WHOLE_PROMPTS = LIMITS | {"max_num_tokens": 1024}  # On a CPU, vLLM cannot cut a prompt into steps for latent attention.
# It is longer than a step, a window, a chunk and a block of the cache.
LONG = random.Random(0).choices(range(256), k=300)
SHORT = [100, 3, 77]
# The published model scales its queries from position 16,384 on, which these prompts would never reach.
MISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 64}
MISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
CHANGES = {"mistral-3": {"rope_parameters": MISTRAL_ROPE, "max_position_embeddings": 1024}}
OTHER_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 32,
    "attention_k_eq_v": False,
    "use_double_wide_mlp": True,
}
_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INT4 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}, "targets": ["Linear"]}
# By vLLM's name for each format: a family, and the format's settings. vLLM validates these, and loads no weights.
QUANTIZED = {
    "fp8": ("glm-5", _BLOCKS),
    "deepseek_v4_fp8": ("deepseek-v4", _BLOCKS | {"scale_fmt": "ue8m0"}),
    "modelopt_fp4": ("nemotron-3", {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "auto_gptq": ("qwen3.5", {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}),
    "awq": ("qwen3.5-moe", {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
    "compressed-tensors": (
        "gemma-4",
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": _INT4}},
    ),
}


def own_drafter(family, folder):
    if CURRENT[family].drafter == "assistant":
        write_assistant(folder / "assistant")
        return folder / "assistant"
    return CURRENT[family].drafter and {"method": "mtp"}


def echoing(model):
    """A prompt that holds much of its own answer, after the two tokens that precede it, for lookup to find."""
    prompt = LONG[:90]
    for _ in range(3):
        prompt = [*prompt[-2:], *greedy_tokens(model, prompt, 6), *LONG[8:90]]
    return prompt


def to_mxfp4(folder, model):
    """Replace gpt-oss's experts, in both, with random ones in the published format."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each family: transformers' model, the prompts, and what vLLM made of them. `build` runs `check` first."""
    models, cases = {}, {}
    for family in CURRENT:
        folder = tmp_path_factory.mktemp(family)
        model = models[family] = write_current(folder / "model", family, **CHANGES.get(family, {}))
        limits = WHOLE_PROMPTS if family in ("glm-5", "deepseek-v4") else LIMITS
        repository = build_for_vllm(folder, folder / "model", own_drafter(family, folder), limits=limits)
        # The second batch finds most of its prompt in the prefix cache.
        batches = [[LONG, SHORT, echoing(model)], [LONG[:-5]]] if family in RAN else []
        cases[family] = case(repository, batches, COUNT)

    folder = tmp_path_factory.mktemp("mxfp4")
    models["mxfp4"] = write_current(folder / "model", "gpt-oss")
    to_mxfp4(folder / "model", models["mxfp4"])
    repository = build_for_vllm(folder, {"model": str(folder / "model"), "dtype": "bfloat16"}, limits=LIMITS)
    cases["mxfp4"] = case(repository, [[LONG, SHORT]], COUNT)

    # The other Gemma 4s have experts, an embedding for each layer or a shared cache, and some copies have no tower.
    folder = tmp_path_factory.mktemp("other-gemma")
    models["other-gemma"] = write_current(folder / "model", "gemma-4", **OTHER_GEMMA)
    edit_config(folder / "model", "config.json", vision_config=None)
    cases["other-gemma"] = case(build_for_vllm(folder, folder / "model"), [[SHORT, LONG[:40]]], COUNT)

    for method, (family, settings) in QUANTIZED.items():
        folder = tmp_path_factory.mktemp(method)
        write_current(folder / "model", family)
        edit_config(folder / "model", "config.json", quantization_config=settings)
        target = {"model": str(folder / "model"), "dtype": "bfloat16"}
        cases[method] = case(build_for_vllm(folder, target, own_drafter(family, folder), limits=WHOLE_PROMPTS))

    results = run_cases(cases)

    def outcome(name):
        assert "error" not in results[name], results[name]["error"]
        return models.get(name), [prompt for batch in cases[name]["batches"] for prompt in batch], results[name]

    return outcome


def reference_logprobs(model, prompt, tokens):
    return model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)


@pytest.mark.parametrize("family", CURRENT)
def test_vllm_validates_the_config_and_finds_the_drafter(outcomes, family):
    assert outcomes(family)[2]["drafter"] == HEADS.get(family, CURRENT[family].architecture)


@pytest.mark.parametrize("family", [*RAN, "other-gemma"])
def test_greedy_tokens_and_their_probabilities_are_those_of_transformers(outcomes, family):
    model, prompts, result = outcomes(family)
    for prompt, answer in zip(prompts, result["answers"], strict=True):
        best = reference_logprobs(model, prompt, answer["tokens"]).max(-1)
        assert len(answer["tokens"]) == COUNT
        assert answer["tokens"] == best.indices.tolist()
        assert answer["logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)


# The assistant here is random. test_heads.py has a trained one.
@pytest.mark.parametrize("family", [family for family in RAN if CURRENT[family].drafter != "assistant"])
def test_drafts_are_both_accepted_and_rejected(outcomes, family):
    answers = outcomes(family)[2]["answers"]
    assert 0 < sum(answer["accepted"] for answer in answers) < sum(answer["drafted"] for answer in answers)


@pytest.mark.parametrize("family", [family for family in RAN if CURRENT[family].recurrent])
def test_a_hybrid_reuses_a_prefix_while_it_speculates(outcomes, family):
    assert outcomes(family)[2]["answers"][-1]["cached"] > 0


@pytest.mark.parametrize("method", QUANTIZED)
def test_vllm_validates_a_quantized_config(outcomes, method):
    assert outcomes(method)[2]["quantization"] == method


def test_gpt_oss_runs_in_its_published_quantization(outcomes):
    """vLLM takes MXFP4 only with bfloat16, whose rounding may turn a near-tie."""
    model, prompts, result = outcomes("mxfp4")
    assert result["quantization"] == "gpt_oss_mxfp4"
    for prompt, answer in zip(prompts, result["answers"], strict=True):
        rows = reference_logprobs(model, prompt, answer["tokens"])
        chosen = rows[range(COUNT), answer["tokens"]].tolist()
        assert chosen == pytest.approx(rows.max(-1).values.tolist(), abs=0.1)
        assert answer["logprobs"] == pytest.approx(chosen, abs=0.1)


def test_a_hybrid_with_its_mtp_head_is_served_through_triton(tmp_path):
    model, prompts = write_current(tmp_path / "model", "qwen3.5"), [LONG, SHORT, LONG[:40]]
    repository = build_for_vllm(tmp_path, tmp_path / "model", {"method": "mtp"}, limits=LIMITS)
    with serving_vllm(repository) as server, Client(server.url) as client, ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda ids: client.generate("", input_ids=ids, max_tokens=24), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.token_ids) == 24
        assert reply.token_ids == reference_logprobs(model, prompt, reply.token_ids).argmax(-1).tolist()
        assert 0 < reply.speculation.accepted < reply.speculation.drafted


def test_the_status_page_says_which_families_ran():
    section = (TESTS.parent / "docs/status.md").read_text().partition("## Current models on the real vLLM")[2]
    rows = [line.split(" | ") for line in section.partition("\n## ")[0].splitlines() if line.startswith("| ")][1:]
    said = {name[2:].lower().replace(" ", "-").replace("ministral", "mistral"): ran for name, _, ran in rows}
    assert {family: ran.startswith("Yes") for family, ran in said.items()} == {each: each in RAN for each in CURRENT}
