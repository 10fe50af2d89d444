"""What a build says and stores about the torch backend's two runners."""

import pytest

from specbuild.errors import RecipeError
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specbuild.tuning.costs import estimated_costs
from specserve.machine.gpu_catalog import gpu_named
from support.checkpoints import write_checkpoint

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}
LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


def build_of(tmp_path, config=(), gpu="H100", limits=(), **keys):
    folder = write_checkpoint(tmp_path / "target", weights=False, **LLAMA_8B | dict(config))
    recipe = {"backend": "torch", "gpu": gpu, "limits": dict(limits), "target": {"model": str(folder), **keys}}
    return Build(parse_recipe(recipe))


def said(build, level):
    return " ".join(finding.message for finding in build.builder.check(building=False) if finding.level == level)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"config": {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}}, "its model_type is 'gemma'"),
        ({"config": {"head_dim": 256}}, "its head_dim is 256"),
        ({"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "its rope is of the type 'dynamic'"),
        ({"config": {"hidden_act": "gelu"}}, "its hidden_act is 'gelu'"),
        ({"dtype": "float32"}, "its dtype is float32"),
        ({"compile": True}, "compile is set"),
        ({"gpus": [0, 1]}, "it is split over the GPUs [0, 1]"),
        ({"gpu": "T4"}, "the T4 is older than Ampere"),
    ],
)
def test_a_model_that_the_fast_runner_cannot_serve_is_noted_or_refused_if_it_needs_that_runner(tmp_path, case, reason):
    assert f"slower transformers runner, because {reason}" in said(build_of(tmp_path, **case), "note")
    for needs in ({"runner": "fast"}, {"quantization": "int8"}):
        assert f"because {reason}" in said(build_of(tmp_path, **case, **needs), "error")


def test_the_runner_is_stored_and_other_backends_refuse_the_key(tmp_path):
    for runner in ("auto", "fast", "transformers"):
        build = build_of(tmp_path, runner=runner)
        assert "runner" not in said(build, "note") + said(build, "error")
        assert build.builder.settings(build.plan.target).items() >= {"runner": runner, "kv_tokens": None}.items()
    assert "because runner is transformers" in said(
        build_of(tmp_path, runner="transformers", quantization="int8"), "error"
    )
    with pytest.raises(RecipeError, match="does not apply to the cpu backend"):
        parse_recipe({"backend": "cpu", "target": {"model": "org/name", "runner": "fast"}})


def test_a_paged_cache_gets_what_memory_is_left_and_int8_leaves_more(tmp_path):
    tight, budgets = {"gpu": "L4", "limits": {"max_batch_size": 64}}, []
    assert "full-length requests" in said(build_of(tmp_path, runner="transformers", **tight), "error")
    for quantization in ("none", "int8"):
        build = build_of(tmp_path, quantization=quantization, **tight)
        assert ("full-length requests" in said(build, "warning"), said(build, "error")) == (True, "")
        budgets.append(build.builder.settings(build.plan.target)["kv_tokens"] * 128 / 2**20)  # at 128 KiB a token
    # Of 22 GiB, 15 are weights, 1.1 headroom and 1.4 workspace. In int8 the layers' 7 billion weights take half.
    assert budgets == pytest.approx([4.6, 11.0], abs=0.2)


def test_tunes_estimate_follows_the_runner(tmp_path):
    def draft_step_and_overhead(**keys):
        large, small = (build_of(tmp_path / str(n), each, **keys).plan for n, each in enumerate(({}, LLAMA_1B)))
        costs = estimated_costs(large, small.target, gpu_named("H100"), 500)[0]
        return 1000 * costs.draft(), 1000 * costs.overhead

    fast, int8, eager = (
        draft_step_and_overhead(**keys) for keys in ({}, {"quantization": "int8"}, {"runner": "transformers"})
    )
    assert eager == pytest.approx((16 * 0.4, 3))  # Python's time for each layer is the limit.
    assert fast == pytest.approx((1.8, 0.3), abs=0.1)
    assert int8[0] < 0.85 * fast[0]
