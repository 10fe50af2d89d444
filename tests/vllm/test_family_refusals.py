"""What `check` refuses of a family on vllm, and that the real vLLM fails on the same recipe."""

from functools import partial

import pytest

from specbuild import pipeline
from specbuild.backends.vllm import support
from specbuild.backends.vllm.builder import VllmBuilder
from specbuild.models.plan import make_plan
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from support.adapters import edit_config, write_adapter
from support.checkpoints import write_checkpoint
from support.commands import cli, write_recipe
from support.current_models import write_current
from support.families import family_config, write_family
from support.vllm import build_for_vllm, needs_vllm
from support.vllm_engines import case, run_cases

PROMPT = [5, 6, 7, 8, 9, 40, 41, 42]
llama = partial(write_checkpoint, hidden_size=128, num_attention_heads=2)


def current(family, **changes):
    return lambda folder: write_current(folder, family, **changes)


def edited(write, **keys):
    def write_and_edit(folder):
        write(folder)
        edit_config(folder, "config.json", **keys)

    return write_and_edit


def quantized(**settings):
    return edited(llama, quantization_config=settings)


def family(name):
    return lambda folder: write_family(folder, family_config(name, head_dim=32))


MISTRAL_4 = {"model_type": "mistral4", "n_routed_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}
# Each has the recipe's parts, what `check` says, and what vLLM says.
REFUSED = {
    "unlisted": ({"target": family("mamba")}, "not among the architectures", "MambaModel"),
    "unnamed": ({"target": edited(llama, architectures=None)}, "no `architectures`", "lm_head"),
    "mistral4": ({"target": current("mistral-3", **MISTRAL_4)}, "Mistral's own format", "No model architectures"),
    "bitsandbytes": (
        {"target": quantized(quant_method="bitsandbytes", load_in_4bit=True)},
        "quantized by bitsandbytes",
        "Unknown quantization method",
    ),
    "gptq": (
        {"target": quantized(quant_method="gptq", bits=3, group_size=128, desc_act=False, sym=True)},
        "quantized by gptq (3 bits)",
        "bits=3",
    ),
    "asymmetric": (
        {"target": quantized(quant_method="gptq", bits=4, group_size=128, desc_act=False, sym=False)},
        "symmetric GPTQ",
        "sym=False",
    ),
    "awq": (
        {"target": quantized(quant_method="awq", bits=8, group_size=128, zero_point=True)},
        "quantized by awq (8 bits)",
        "num_bits = 8",
    ),
    "modelopt": (
        {"target": quantized(quant_method="modelopt", quant_algo="W4A16_AWQ", group_size=128)},
        "Model Optimizer (W4A16_AWQ)",
        "ModelOpt currently only supports",
    ),
    "float16": ({"target": family("gemma2"), "dtype": "float16"}, "is float16", "does not support float16"),
    "stages": (
        {"target": edited(llama, architectures=["Gemma3nForCausalLM"]), "pipeline_parallel": 2},
        "pipeline_parallel is 2",
        "Pipeline parallelism is not supported",
    ),
    "mtp": (
        {"target": edited(llama, num_hidden_layers=1, num_nextn_predict_layers=1), "draft": {"method": "mtp"}},
        "whose MTP layers vLLM",
        "Duplicate layer name",
    ),
    "mtp-as-draft": (
        {"target": current("glm-5"), "draft": current("glm-5")},
        "only the MTP head",
        "DeepSeekMTP.forward() missing",
    ),
    "recurrent-draft": (
        {"target": current("nemotron-3"), "draft": current("lfm2")},
        "only the target's recurrent state",
        "state copy funcs",
    ),
    "experts-in-draft": ({"target": llama, "draft": current("gpt-oss")}, "has experts", "group is not initialized"),
}


def written(folder, target, draft=None, **keys):
    """The recipe's `target` and `draft`."""
    target(folder / "target")
    if callable(draft):
        draft(folder / "draft")
        draft = {"method": "model", "model": str(folder / "draft")}
    return {"model": str(folder / "target"), **keys}, draft


def errors(folder, adapters=(), **parts):
    keys = {"backend": "vllm", "limits": {"max_seq_len": 256}, "adapters": dict(adapters)}
    return cli("check", write_recipe(folder, *written(folder, **parts), **keys), status=1).output


@pytest.mark.parametrize("name", REFUSED)
def test_check_names_the_cause(tmp_path, name):
    parts, cause, _ = REFUSED[name]
    assert cause in errors(tmp_path, **parts)


@pytest.fixture(scope="module")
def unchecked(tmp_path_factory):
    """What vLLM makes of each recipe, built with the checks turned off."""
    cases = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VllmBuilder, "check", lambda *_, **__: [])
        patch.setattr(pipeline, "check_head_support", lambda _: [])
        patch.setattr(pipeline, "check_plan", lambda _: [])
        for name, (parts, _, _) in REFUSED.items():
            folder = tmp_path_factory.mktemp(name)
            repository = build_for_vllm(folder, *written(folder, **parts), limits={"max_num_tokens": 512})
            cases[name] = case(repository, [[PROMPT]], 4)
    return run_cases(cases)


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_vllm) for name in REFUSED])
def test_vllm_fails_too(unchecked, name):
    assert REFUSED[name][2] in unchecked[name].get("error", "It ran.")


def test_adapters_need_a_family_with_lora(tmp_path):
    write_adapter(tmp_path / "adapter", llama(tmp_path / "base"))
    target = edited(llama, architectures=["OrionForCausalLM"])
    assert "The recipe has `adapters`, but" in errors(tmp_path, {"mine": str(tmp_path / "adapter")}, target=target)


def test_ranks_must_divide_the_recurrent_layers(tmp_path):
    assert "linear_num_key_heads = 2, which 4 ranks" in errors(tmp_path, target=current("qwen3.5"), tensor_parallel=4)
    assert "n_groups = 2, which 4 ranks" in errors(tmp_path / "n", target=current("nemotron-3"), tensor_parallel=4)


@pytest.mark.parametrize(
    ("write", "too_old", "new_enough"), [(current("glm-5"), 89, 90), (quantized(quant_method="mxfp4"), 75, 80)]
)
def test_a_gpu_may_be_too_old(tmp_path, write, too_old, new_enough):
    plan = make_plan(load_recipe(write_recipe(tmp_path, *written(tmp_path, write), backend="vllm")), Cache())
    (finding,) = support.check_family(plan, too_old)
    assert f"SM {new_enough} or later" in finding.message
    assert not list(support.check_family(plan, new_enough))
