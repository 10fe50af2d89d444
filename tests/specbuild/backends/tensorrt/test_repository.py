"""`specserve repo` around engines that exist, and what `serve` makes of the result."""

import json
import shutil

import pytest

from specbuild.migrations.repository import upgrade_snapshot
from specbuild.store.templates import read_config
from specserve.launch.snapshot import check_servable, stored_config, take_snapshot
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.tensorrt import TensorRtSettings
from support.commands import FREE_PORTS, cli, write_recipe
from support.machines import A10, H100, STANDINS, GpuMachine


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_target, tiny_draft):
    folder = tmp_path_factory.mktemp("engines")
    keys = {"limits": {"max_seq_len": 512, "max_batch_size": 4}, "speculation": {"max_draft_tokens": 5}}
    with GpuMachine(folder / "machine").active():
        target = {"model": str(tiny_target), "tensor_parallel": 2}
        cli("engines", write_recipe(folder, target, tiny_draft, backend="tensorrt", **keys), "--out", folder / "out")
    return folder / "out"


@pytest.fixture
def repo(built, tmp_path, tiny_target, tiny_draft):
    """Runs the command on a copy of the engines, after `change` has edited the target's config.json."""

    def run(change=None, status=0, target=None, **keys):
        engines = shutil.copytree(built, tmp_path / "engines", dirs_exist_ok=True)
        config = json.loads((engines / "target/config.json").read_text())
        if change:
            change(config)
        (engines / "target/config.json").write_text(json.dumps(config))
        recipe = write_recipe(
            tmp_path, {"model": str(tiny_target), **(target or {})}, tiny_draft, backend="tensorrt", **keys
        )
        folders = ["--target-engine", engines / "target", "--draft-engine", engines / "draft"]
        result = cli("repo", recipe, *folders, "--out", tmp_path / "repo", status=status)
        return result.stderr if status else tmp_path / "repo"

    return run


def test_the_engines_decide_what_the_recipe_leaves_out(repo):
    root = repo(lambda config: config["pretrained_config"].update(logits_dtype="float16"))
    manifest = Manifest.read(root)
    assert (manifest.target.max_seq_len, manifest.max_batch_size, manifest.max_draft_tokens) == (512, 4, 5)
    assert (manifest.target.tensorrt.gpus, manifest.target.tensorrt.logits_dtype) == ([0, 1], "float16")
    config = " ".join((root / "tiny_target/config.pbtxt").read_text().split())
    assert 'name: "draft_logits" data_type: TYPE_FP16' in config
    assert 'key: "gpt_model_path" value { string_value: "tiny_target/1" }' in config
    assert 'key: "max_tokens_in_paged_kv_cache" value { string_value: "2304" }' in config
    settings = manifest.target.settings_as(TensorRtSettings)
    assert (settings.kv_tokens, settings.max_num_tokens) == (2304, 2048)
    assert manifest.draft.settings_as(TensorRtSettings).kv_tokens == 2176


def test_a_kv_pool_that_was_tuned_by_hand_reaches_the_runtime(repo, tmp_path):
    config = repo() / "tiny_target/config.pbtxt"
    config.write_text(config.read_text().replace('"2304"', '"1024"'))
    take_snapshot(root := config.parents[1], snapshot := tmp_path / "snapshot")
    upgrade_snapshot(snapshot, Manifest.read(root))
    assert [Manifest.read(each).target.settings["kv_tokens"] for each in (root, snapshot)] == [2304, 1024]


def test_only_the_target_streams_and_only_the_draft_has_graphs(repo):
    root = repo()
    target, draft = stored_config(root / "tiny_target"), stored_config(root / "tiny_draft")
    assert target.model_transaction_policy.decoupled
    assert "cuda_graph_mode" not in target.parameters
    assert not draft.model_transaction_policy.decoupled
    assert [draft.parameters[key].string_value for key in ("cuda_graph_mode", "cuda_graph_cache_size")] == ["true", "4"]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("build_config", {"max_draft_len": 0}, "max_draft_len is 0"),
        ("build_config", {"speculative_decoding_mode": 1}, "speculative_decoding_mode is 1, but must be 2"),
        ("build_config", {"plugin_config": {"use_paged_context_fmha": False}}, "use_paged_context_fmha is false"),
        ("build_config", {"kv_cache_type": "CONTINUOUS"}, 'kv_cache_type is "continuous"'),
        ("pretrained_config", {"hidden_size": 4096}, "hidden_size is 4096, but must be 64"),
        ("pretrained_config", {"vocab_size": 32000}, "vocab_size is 32000"),
        ("pretrained_config", {"rotary_base": 5e5}, "rotary_base is 500000.0, but must be 10000.0"),
        ("pretrained_config", {"mapping": {"world_size": 4, "tp_size": 4}}, "rank3.engine is missing"),
        (None, {"version": "1.1.0"}, "from TensorRT-LLM 1.1.0 and 1.2.1"),
    ],
)
def test_an_engine_that_cannot_do_the_job_is_refused(repo, section, change, message):
    assert message in repo(lambda config: (config[section] if section else config).update(change), status=2)


def test_a_recipe_that_asks_more_than_the_engine_has_is_refused(repo):
    keys = {"limits": {"max_seq_len": 600, "max_batch_size": 9}, "speculation": {"max_draft_tokens": 8}}
    message = repo(status=2, target={"quantization": "int8", "tensor_parallel": 1}, **keys)
    for part in ("600, but the engine allows 512", "9, but the engine allows 4", "8, but the engine allows 5"):
        assert part in message
    assert 'quant_algo is null, but must be "W8A16"' in message
    assert "world_size is 2, but must be 1" in message


def test_a_gpu_or_a_step_that_the_engines_would_overrule_is_refused(repo):
    assert "the recipe's gpu is A10, but the engine runs only on H100" in repo(status=2, gpu="A10")
    assert "Set it to 2048, or leave it out" in repo(status=2, limits={"max_num_tokens": 1024})
    assert repo(gpu="H100", limits={"max_num_tokens": 2048}).is_dir()


def test_memory_is_planned_by_the_engines_own_limits_and_gpu(repo):
    message = repo(lambda config: config["build_config"].update(max_batch_size=10**7), status=2)
    assert "Not even one request fits" in message
    assert "GiB of 79.0" in message


def test_building_the_engines_again_in_place_leaves_the_repository_alone(repo, tmp_path):
    root = repo()
    (tmp_path / "engines/target/rank0.engine").write_text("")
    assert (root / "tiny_target/1/rank0.engine").stat().st_size


def test_cpu_engines_can_be_adopted_too(tmp_path, tiny_target, built):
    recipe = write_recipe(tmp_path, tiny_target)
    cli("engines", recipe, "--out", tmp_path / "engines")
    cli("repo", recipe, "--target-engine", tmp_path / "engines/target", "--out", tmp_path / "repo")
    assert Manifest.read(tmp_path / "repo").target.path == "tiny/1/target"
    wrong = cli("repo", recipe, "--target-engine", built / "target", "--out", tmp_path / "repo", status=2)
    assert "is not a cpu engine" in wrong.stderr


@pytest.mark.parametrize(
    ("version", "gpus", "message"),
    [
        (
            "1.1.0",
            [H100] * 2,
            "built with TensorRT-LLM 1.2.1, and this machine has 1.1.0. Serve it in nvcr.io/nvidia/tritonserver:26.07-",
        ),
        (None, [H100] * 2, "it is not installed here"),
        ("1.2.1", [A10] * 2, "built for NVIDIA H100 80GB HBM3, but GPU 0 is NVIDIA A10"),
        ("1.2.1", [H100], "uses GPU 1, but only 1 are visible"),
    ],
)
def test_serve_refuses_another_release_or_gpu_before_loading(repo, machine, version, gpus, message):
    root = repo()
    machine.fit(version, gpus)
    assert message in cli("serve", root, *FREE_PORTS, status=1).stderr


def test_serve_names_the_image_for_older_engines(repo, machine):
    manifest = repo() / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"1.2.1"', '"1.1.0"'))
    assert "tritonserver:26.02-trtllm-python-py3" in cli("serve", manifest.parent, *FREE_PORTS, status=1).stderr


def test_serve_refuses_a_config_whose_logits_type_is_not_the_engines(repo, machine):
    config = repo() / "tiny_target/config.pbtxt"
    config.write_text(
        config.read_text().replace('"draft_logits"\n  data_type: TYPE_FP32', '"draft_logits" data_type: TYPE_FP16')
    )
    assert (
        "draft_logits as TYPE_FP16, but the engine's logits are float32"
        in cli("serve", config.parents[1], status=1).stderr
    )


def test_a_dry_run_of_serve_prints_the_orchestrator_command_without_a_gpu(repo):
    line = cli("serve", repo(), "--dry-run", "--grpc-port", 9001).stdout
    assert line.startswith("cd /")
    for part in ("TRTLLM_ORCHESTRATOR=1", "mpirun --allow-run-as-root", "-n 1", "--grpc-port=9001", "size=1:0"):
        assert part in line
    assert "TRTLLM_KVCACHE_TRANSFER_BUFFER_SIZE=0B " in line


@pytest.mark.parametrize(("cores", "warns"), [(8, True), (9, False)])
def test_serve_warns_of_too_few_cores_for_its_engines(repo, machine, monkeypatch, capsys, cores, warns):
    root = repo()
    monkeypatch.setattr("specserve.machine.checks.cpu_count", lambda: cores)
    check_servable(root, Manifest.read(root))
    assert ("keep 9 CPU cores busy, and this process may use 8." in capsys.readouterr().err) == warns


def test_the_public_model_keeps_upstreams_tensor_names_types_and_shapes():
    contract, config = json.loads((STANDINS / "contract.json").read_text()), read_config("public")
    upstream = {tensor["name"]: tensor for tensor in contract["bls_inputs"] + contract["bls_outputs"]}
    shared = [tensor for tensor in [*config.input, *config.output] if tensor.name in upstream]
    assert len(shared) > 30
    for tensor in shared:
        kind = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type].name
        rule = upstream[tensor.name]
        assert (kind, tensor.dims, tensor.HasField("reshape")) == (
            rule["data_type"],
            rule["dims"],
            rule.get("reshape") == [],
        )
