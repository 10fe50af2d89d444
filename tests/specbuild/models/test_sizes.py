"""How large a model is taken to be, and what that means for the memory plan and for `tune`."""

import json
import re
import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from specbuild.models.memory import CUDA_BYTES, GIB, plan_memory
from specbuild.models.plan import make_plan
from specbuild.models.sizes import sizes_of
from specbuild.recipe import parse_recipe
from specbuild.store.cache import Cache
from specserve.runtime.api.manifest import Footprint
from specserve.runtime.engine.resources import HEADROOM_BYTES, memory_limit
from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import SPECSERVE, cli, write_recipe
from support.families import FAMILIES, family_config, write_family

QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def sizes(folder):
    recipe = parse_recipe({"backend": "torch", "target": {"model": str(folder)}})
    return sizes_of(make_plan(recipe, Cache()).target.checkpoint)


def check(tmp_path, config, spec=None, status=0, **keys):
    model = {"model": str(write_checkpoint(tmp_path / "model", weights=False, **config)), **(spec or {})}
    return cli("check", write_recipe(tmp_path, model, **keys), status=status).stdout


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("qwen3_moe", {"mlp_only_layers": [0]})],
)
def test_a_familys_config_gives_the_size_of_its_matrices(tmp_path, family, changes):
    model = write_family(tmp_path, family_config(family, **changes))
    matrices = [p.numel() for name, p in model.named_parameters() if p.ndim > 1 and "shared_expert_gate" not in name]
    assert sizes(tmp_path).parameters == sum(matrices)


def test_stored_tensors_outrank_the_config(tmp_path):
    file = write_checkpoint(tmp_path / "wider") / "model.safetensors"
    tensors = load_file(file) | {"model.adapter.weight": np.ones((300, 300), np.float32)}
    save_file(tensors, file)
    assert sizes(file.parent).weight_bytes(2) == 2 * sum(tensor.size for tensor in tensors.values())

    tied = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)  # its head is stored all the same
    assert sizes(tied).weight_bytes(2) == 2 * (sum(t.size for t in load_file(tied / file.name).values()) - 264 * 64)

    file = write_checkpoint(tmp_path / "packed", quantization_config={"quant_method": "awq", "bits": 4}) / file.name
    tensors = {
        name: tensor.astype(np.int8 if "proj" in name else np.float16) for name, tensor in load_file(file).items()
    }
    save_file(tensors, file)
    assert sizes(file.parent).weight_bytes(0.5) == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(("bits", "gib"), [(8, 63.8), (4, 31.9)])
def test_bitsandbytes_is_sized_by_the_mode_that_is_on(tmp_path, bits, gib):
    modes = {"load_in_8bit": bits == 8, "load_in_4bit": bits == 4}
    stored = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4", **modes}
    model = write_checkpoint(tmp_path, weights=False, quantization_config=stored, torch_dtype="bfloat16", **LLAMA_70B)
    report = cli("check", write_recipe(tmp_path, model, backend="torch", gpu="H200"), status=1).stdout
    assert f"target weights {gib} " in report


@pytest.mark.parametrize("backend", ["tensorrt", "llmapi"])
def test_the_memory_plan_holds_every_expert_and_tritons_own_context(tmp_path, backend):
    report = check(tmp_path, QWEN3_30B_A3B, backend=backend, gpu="H100")
    assert re.search(r"GPU 0: target weights 56\.9 .* \+ Triton 0\.8 \+ headroom", report)  # 30.5 billion parameters
    assert "Not even one request fits" in check(tmp_path, QWEN3_30B_A3B, backend=backend, gpu="L40S", status=1)


def test_tritons_context_is_on_gpu_0_wherever_the_engines_are(tmp_path):
    report = check(tmp_path, {}, {"gpus": [1]}, backend="tensorrt", gpu="H100")
    assert "No engine is on GPU 0, but Triton itself takes" in report
    assert "+ Triton" not in report
    part = Footprint("target", [0], 10 * GIB, 0, 2**20, 1024)
    without, counted = (plan_memory([part], 64, 20, server_gpu=gpu).kv_tokens["target"] for gpu in (None, 0))
    assert (without - counted) * 2**20 == CUDA_BYTES


@given(
    st.lists(st.tuples(st.floats(1, 40), st.integers(2**12, 2**19), st.booleans()), min_size=2, max_size=2),
    st.integers(1, 64),
)
def test_engines_that_take_a_share_get_their_cache_whichever_loads_first(engines, sequences):
    parts = [
        Footprint(role, [0], gib * GIB, GIB, per_token, 4096, takes_share)
        for role, (gib, per_token, takes_share) in zip(("target", "draft"), engines, strict=True)
    ]
    plan = plan_memory(parts, sequences, 80, server_gpu=0)
    if any(finding.level == "error" for finding in plan.findings):
        assert sum(part.fixed + 4 * part.kv_per_sequence for part in parts) > 60 * GIB
        return
    for order in (parts, parts[::-1]):
        free = 80 * GIB - CUDA_BYTES
        for part in order:
            free -= part.fixed
            budget = plan.kv_tokens[part.role] * part.kv_per_token
            taken = plan.kv_shares[part.role] * free if part.takes_share else min(budget, 0.95 * free)
            assert taken >= 0.999 * max(budget, part.kv_per_sequence)
            free -= taken


def test_tune_costs_a_mixture_by_the_experts_that_a_pass_touches(tmp_path):
    def predicted(name, **config):
        target = write_checkpoint(tmp_path / name, weights=False, **QWEN3_30B_A3B | config)
        recipe = write_recipe(tmp_path, target, write_checkpoint(tmp_path / "draft", weights=False), backend="tensorrt")
        options = ["--gpu", "L40S", "--acceptance", 0.9, "--draft-tokens", 4, "--json"]
        return json.loads(cli("tune", recipe, *options).stdout)["drafts"][0]

    mixture, dense = predicted("mixture"), predicted("dense", num_experts_per_tok=128)
    # 3.3 of its 30.5 billion parameters, at 85% of 864 GB/s, and 48 layers of 18 microseconds.
    assert mixture["target_ms"] == pytest.approx(3.35e9 * 2 / (0.85 * 864e6) + 48 * 0.018, rel=0.03)
    assert dense["target_ms"] > 7 * mixture["target_ms"]
    # Five rows wake 28% of the experts where one wakes 6%, so verifying is far from free.
    assert mixture["speedup"] < 0.5 * dense["speedup"]


@pytest.mark.parametrize(("gpu", "gib"), [("H100", 29.0), ("A100-80GB", 56.9)])
def test_fp8_on_torch_is_sized_in_16_bits_on_a_gpu_that_lacks_it(tmp_path, gpu, gib):
    stored = {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "torch_dtype": "bfloat16",
    }
    assert f"target weights {gib} " in check(tmp_path, QWEN3_30B_A3B | stored, backend="torch", gpu=gpu)


def test_a_latent_kv_cache_is_sized_as_such(tmp_path):
    found = sizes(
        write_checkpoint(tmp_path, weights=False, num_hidden_layers=61, kv_lora_rank=512, qk_rope_head_dim=64)
    )
    assert found.kv_bytes_per_token(2, ranks=8) == 61 * 576 * 2


def cpu_recipe(folder, backend):
    """Its weights take under 0.1 GiB, and the KV cache of one request 0.5 GiB."""
    shape = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    model = write_checkpoint(folder / "model", weights=False, max_position_embeddings=32768, **shape)
    keys = {"device": "cpu", "dtype": "bfloat16"} if backend == "torch" else {}
    limits = {"max_seq_len": 32768, "max_batch_size": 8}
    return write_recipe(folder, {"model": str(model), **keys}, backend=backend, limits=limits)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("gib", "expected"),
    [
        (4.2, r"Note: Memory with 8 full-length requests: .* target KV cache 4\.0 .* of 4\.7\.\n"),
        (1.5, r"Warning: .* of 2\.0\. .* would hold 2\.9 of them, and others would wait"),
        (0.25, r"Warning: .* would cut the context to about 16\d\d\d tokens"),
        (0, r"Warning: .* no room for a KV cache"),
    ],
)
def test_the_plan_for_the_cpu_keeps_within_a_cgroups_limit(tmp_path, monkeypatch, backend, gib, expected):
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (group / "memory.max").write_text(str(int(gib * GIB) + HEADROOM_BYTES))
    monkeypatch.setattr("specbuild.models.memory.memory_limit", partial(memory_limit, tmp_path))
    assert re.search(expected, cli("check", cpu_recipe(tmp_path, backend)).stdout)


def test_the_plan_for_the_cpu_keeps_within_ulimit_v(tmp_path):
    command = [
        "sh",
        "-c",
        f'ulimit -v {3 * 2**20} && exec "$@"',
        "sh",
        *SPECSERVE,
        "check",
        cpu_recipe(tmp_path, "cpu"),
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"Warning: .* GiB of 3\.0\. .* would hold 4\.9 of them", report)
