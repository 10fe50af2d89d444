"""The vllm backend's checks, arguments and launch, as far as they need no vLLM. tests/vllm has the rest."""

import json
import sys

import pytest

from specserve.launch.endpoints import LaunchError
from specserve.launch.nodes import node_at
from specserve.machine.checks import ThisMachine
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.hosting import Job, Node
from specserve.runtime.backends.vllm.arguments import engine_arguments
from specserve.runtime.backends.vllm.hosting import ENVIRONMENT_VARIABLE, PYTHON_VARIABLE, vllm_python
from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import FREE_PORTS, build_repository, cli, write_recipe


@pytest.fixture
def arguments(tmp_path, tiny_target):
    def build(draft=None, target=None, **keys):
        root = build_repository(tmp_path, {"model": str(tiny_target), **(target or {})}, draft, backend="vllm", **keys)
        return engine_arguments(root, Manifest.read(root))

    return build


@pytest.fixture
def refusal(tmp_path, tiny_target):
    def check(target=None, status=1, **keys):
        recipe = write_recipe(tmp_path, {"model": str(tiny_target), **(target or {})}, backend="vllm", **keys)
        return " ".join(cli("check", recipe, status=status).output.split())

    return check


def test_drafts_are_verified_exactly_and_get_shorter_until_there_are_none(arguments, tiny_draft):
    config = arguments(tiny_draft, limits={"max_batch_size": 200})["speculative_config"]
    assert (config["method"], config["rejection_sample_method"]) == ("draft_model", "standard")
    schedule = [(1, 28, 8), (29, 51, 4), (52, 85, 2), (86, 128, 1), (129, 200, 0)]
    assert config["num_speculative_tokens_per_batch_size"] == schedule
    assert "num_speculative_tokens_per_batch_size" not in arguments(tiny_draft)["speculative_config"]


def test_engine_args_join_the_sections_that_the_recipe_fills(arguments):
    found = arguments(engine_args={"enforce_eager": True, "speculative_config": {"prompt_lookup_max": 7}})
    lookup = found["speculative_config"]
    assert (found["enforce_eager"], lookup["method"], lookup["prompt_lookup_max"]) == (True, "ngram", 7)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"max_model_len": 99}, "the recipe sets that. Use limits.max_seq_len instead"),
        ({"speculative_config": {"method": "suffix"}}, "the recipe sets that. Use draft instead"),
        ({"speculative_config": {"rejection_sample_method": "fly"}}, "it would change the answers"),
        ({"speculative_config": '{"rejection_sample_method": "fly"}'}, "it is a section"),
        ({"speculative_config.rejection_sample_method": "fly"}, "without dots"),
        ({"hf_overrides": {"rope_theta": 1}}, "it would change the answers"),
        ({"prefix_caching_hash_algo": "xxhash"}, "learn of a caller's text"),
        ({"compilation_config": {"inductor_passes": {"a": "b.c"}}}, "could run any installed code"),
        ({"gpu_memory_utilization": 7}, "less than or equal to 1"),
        ({"speculative_config": {"prompt_lookup_min": 5}}, "prompt_lookup_min 5 and prompt_lookup_max 4"),
        ({"speculative_config": {"draft_sample_method": "greedy"}}, "not an argument of vLLM with this drafter"),
        ({"--enforce-eager": True}, "Did you mean enforce_eager?"),
    ],
)
def test_engine_args_that_the_recipe_sets_or_that_change_answers_are_refused(refusal, given, said):
    assert said in refusal(engine_args=given)


@pytest.mark.parametrize(
    "given",
    [{"draft_tensor_parallel_size": 1}, {"use_local_argmax_reduction": True}, {"enable_adaptive_verification": True}],
)
def test_a_drafters_argument_that_vllm_accepts_and_then_fails_on_is_refused(refusal, tiny_draft, given):
    said = refusal({"tensor_parallel": 2}, draft=tiny_draft, engine_args={"speculative_config": given})
    assert "it stops vLLM with some drafters or settings" in said


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ({"nodes": 2}, "take 1 GPUs, which 2 nodes cannot hold in equal parts"),
        ({"tensor_parallel": 16}, "Set target.nodes to 2 or more"),
        ({"pipeline_parallel": 3}, "has 2 layers"),
    ],
)
def test_a_target_that_cannot_be_spread_so_is_refused(refusal, target, said):
    assert said in refusal(target=target)


def test_gpus_names_those_of_each_node(arguments, refusal):
    assert arguments(target={"nodes": 2, "gpus": [2, 3]})["tensor_parallel_size"] == 4
    assert "one GPU for each of" in refusal(target={"tensor_parallel": 4, "nodes": 2, "gpus": [0, 1, 2]}, status=2)


def test_only_vllm_goes_past_one_machine_and_plans_each_nodes_own_gpus(tmp_path):
    model = {"model": str(write_checkpoint(tmp_path / "large", weights=False, **LLAMA_70B))}
    spread = model | {"tensor_parallel": 16, "nodes": 2}
    said = cli("check", write_recipe(tmp_path, spread, backend="llmapi"), status=2).output
    assert "Use `backend: vllm` and `nodes`" in said
    said = cli("check", write_recipe(tmp_path, spread, backend="vllm", gpu="H100")).output
    assert ("GPU 7:" in said, "GPU 8:" in said) == (True, False)


@pytest.mark.parametrize(
    ("leader", "place"),
    [
        ("head", ("head", 29501)),
        ("10.0.0.1:7", ("10.0.0.1", 7)),
        ("fd00::1", ("fd00::1", 29501)),
        ("[::1]:7", ("::1", 7)),
    ],
)
def test_the_leader_is_a_host_with_or_without_a_port(leader, place):
    assert node_at(1, leader) == Node(1, *place)


@pytest.mark.parametrize("leader", ["", "head:port", "head:0", "head:70000", "0.0.0.0", "tcp://head:1", None])
def test_any_other_leader_is_refused(leader):
    with pytest.raises(LaunchError, match="--leader"):
        node_at(1, leader)


@pytest.mark.parametrize(
    ("nodes", "flags", "said"),
    [
        (2, [], "was built for 2 nodes. On each, add --leader"),
        (2, ["--leader", "127.0.0.1", "--node-rank", 2], "--node-rank is 2"),
        (1, ["--leader", "127.0.0.1"], "was built for one machine"),
    ],
)
def test_serve_refuses_a_place_that_the_build_does_not_have(tmp_path, tiny_target, nodes, flags, said):
    target = {"model": str(tiny_target), "tensor_parallel": 2, "nodes": nodes}
    assert (
        said in cli("serve", build_repository(tmp_path, target, backend="vllm"), *FREE_PORTS, *flags, status=1).stderr
    )


@pytest.mark.parametrize(
    ("version", "found"),
    [("0.36.2+cu130", None), ("0.31.0", "has 0.31.0"), ("0.360.0", "has 0.360.0"), (None, "has none")],
)
def test_only_the_supported_release_is_served_on(tmp_path, monkeypatch, version, found):
    if version:
        (tmp_path / "vllm-0.dist-info").mkdir()
        (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)
    [fact] = BACKENDS["vllm"].check_machine(ThisMachine(), Job(serves=True))
    assert fact.ok if found is None else (found in fact.found and "pip install 'vllm==0.36.*'" in fact.fix)


def test_vllm_is_found_beside_its_command_even_through_a_link(tmp_path, monkeypatch):
    for name in ("own/bin/vllm", "own/bin/python3"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    (tmp_path / "vllm").symlink_to(tmp_path / "own/bin/vllm")
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert vllm_python() == str(tmp_path / "own/bin/python3")
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "own"))
    [fact] = BACKENDS["vllm"].check_machine(ThisMachine(), Job(serves=True))
    assert "which is no program" in fact.found


def test_vllm_sees_only_the_recipes_gpus_and_triton_sees_none(machine):
    machine.fit(gpus=["NVIDIA H100 80GB HBM3, 81559, 9.0"] * 4)
    variables = BACKENDS["vllm"].launch(ThisMachine(), [1, 3], 8).environment
    theirs = json.loads(variables[ENVIRONMENT_VARIABLE])
    assert (theirs["CUDA_VISIBLE_DEVICES"], variables["CUDA_VISIBLE_DEVICES"]) == ("1,3", "")
    assert theirs["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
