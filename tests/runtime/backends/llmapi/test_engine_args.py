"""`engine_args`: what `check` refuses, and what reaches the stand-in."""

import json

import pytest

from specbuild.backends.llmapi import engine_args
from specserve.runtime.api.manifest import RepositoryError
from specserve.runtime.backends.llmapi.releases import TARGETED
from support.commands import build_repository, cli, write_recipe
from support.llmapi_heads import HYBRID, write_head, write_target
from support.machines import STANDINS

SNAPSHOTS = {"kv_cache_config": {"mamba_state_config": {"periodic_snapshot_interval": 256}}}


def check(tmp_path, arguments, status=1):
    target = write_target(tmp_path / "target", weights=False)
    recipe = write_recipe(tmp_path, target, backend="llmapi", gpu="H100", engine_args=arguments)
    return " ".join(cli("check", recipe, status=status).stdout.split())


@pytest.mark.parametrize("version", ["1.2.1", "1.4.0rc1"])
def test_further_arguments_join_ours_section_by_section(load, version):
    plain = {"enable_chunked_prefill": True, "moe_config": {"backend": "TRTLLM"}, "cuda_graph_config": None}
    cache = {"host_cache_size": 2**30, "enable_block_reuse": False}
    sections = {"kv_cache_config": cache, "speculative_config": {"max_matching_ngram_size": 2}}
    _, given = load(version, engine_args=plain | sections)
    assert {name: given["arguments"][name] for name in plain} == plain
    assert given["kv"] == cache | {"dtype": "auto", "max_tokens": given["kv"]["max_tokens"]}
    assert (given["speculation"]["max_matching_ngram_size"], given["speculation"]["max_draft_len"]) == (2, 8)


def test_a_block_head_takes_its_own_arguments(load, tmp_path):
    arguments = {"speculative_config": {"attention_backend": "TRTLLM"}}
    _, given = load("1.4.0rc1", write_head(tmp_path / "head", "dflash"), engine_args=arguments)
    assert given["speculation"]["attention_backend"] == "TRTLLM"
    assert "not an argument of the LLM API" in check(tmp_path, arguments)


def test_snapshots_let_a_recurrent_model_reuse_prefixes(load):
    cache = load("1.4.0rc1", target=HYBRID, engine_args=SNAPSHOTS)[1]["kv"]
    assert (cache["enable_block_reuse"], cache["mamba_state_config"]) == (True, {"periodic_snapshot_interval": 256})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_batch_size": 4}, "the recipe sets that. Use limits.max_batch_size instead"),
        ({"kv_cache_config": {"dtype": "fp8"}}, "Use target.kv_cache_quantization instead"),
        ({"speculative_config": {"max_draft_len": 2}}, "Use speculation.max_draft_tokens instead"),
        ({"load_format": "dummy"}, "would change the answers"),
        ({"kv_cache_config": {"max_attention_window": [64]}}, "would change the answers"),
        ({"moe_config": {"use_low_precision_moe_combine": True}}, "would change the answers"),
        ({"speculative_config": {"use_relaxed_acceptance_for_thinking": True}}, "would change the answers"),
        ({"speculative_config": {"is_public_pool": True}}, "draft from another's text"),
        ({"stream_interval": 4}, "counts of drafted and accepted tokens"),
        ({"allreduce_strategy": "LOWPRECISION"}, "Input should be 'AUTO', 'NCCL'"),
        ({"kv_cache_config": {"mamba_ssm_cache_dtype": "float16"}}, "Input should be 'auto' or 'float32'"),
        ({"kv_cache_config": {"enable_block_reuse": True}}, "Input should be False"),
        ({"enable_chunked_prefill": "no"}, "valid boolean"),
        ({"enable_chunked_prefill": {"on": True}}, "valid boolean"),
        ({"cuda_graph_config": {"batch_sizes": [1, 2], "max_batch_size": 8}}, "only one of"),
        ({"cuda_graph_config": {"enable_pading": True}}, "Did you mean cuda_graph_config.enable_padding?"),
        ({"kv_cache_config": None}, "it is a section"),
        ({"speculative_config": 3}, "it is a section"),
        ({"env_overrides": {"A": "1"}}, "not an argument of the LLM API"),
    ],
)
def test_what_is_unsafe_or_wrong_is_refused_by_name(tmp_path, arguments, words):
    assert words in check(tmp_path, arguments)


def test_an_argument_of_a_later_release_follows_the_rule_for_models(machine, load, tmp_path):
    assert "engine_args has mamba_state_config, which TensorRT-LLM 1.2.1 lacks" in check(tmp_path, SNAPSHOTS)
    machine.fit(None)
    assert "1.2.1, the release in the default image, lacks" in check(tmp_path, SNAPSHOTS, status=0)
    with pytest.raises(RepositoryError, match=r"engine_args needs mamba_state_config, which TensorRT-LLM 1\.2\.1"):
        load("1.2.1", built_on="1.4.0rc1", engine_args=SNAPSHOTS)


def test_each_allowed_name_is_upstreams_and_is_refused_on_a_release_without_it():
    fields = json.loads((STANDINS / "contract.json").read_text())["llm_arguments"]
    for key in engine_args._ALLOWED:
        path = key.split(".")
        steps = list(zip(["LLM", *path], path, strict=False))
        assert all(name in f"{fields[owner]['both']} {fields[owner].get('later')}".split() for owner, name in steps)
        arguments = None
        for name in reversed(path):
            arguments = {name: arguments}
        is_later = any(name not in fields[owner]["both"].split() for owner, name in steps)
        assert any(TARGETED.lacks_for_arguments(arguments)) == is_later, key


def test_a_server_is_launched_without_usage_statistics(machine, tmp_path):
    repository = build_repository(tmp_path, write_target(tmp_path / "target"), backend="llmapi")
    assert "TRTLLM_NO_USAGE_STATS=1" in cli("serve", repository, "--dry-run").stdout
