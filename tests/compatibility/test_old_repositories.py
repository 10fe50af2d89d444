"""Each release's repositories run on today's runtime, give the answers that they gave, and are left as they are."""

import json
import os
import shutil
import subprocess
import zipfile
from dataclasses import replace

import pytest

import specserve
from compatibility.checks import assert_same_answers
from compatibility.deployment import GREEDY
from compatibility.pins.launch import launch_words
from compatibility.release import FIRST, SECOND, environment_of, recorded
from specbuild import LocalClient
from specbuild.migrations.cpu_engine import convert_engine
from specbuild.migrations.repository import is_older, upgrade_snapshot
from specbuild.store.templates import write_config
from specserve import Client
from specserve.launch import snapshot as snapshots
from specserve.launch.integrity import record_files
from specserve.launch.snapshot import stored_config
from specserve.runtime.api.manifest import Manifest, RepositoryError
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.backends.tensorrt import TensorRtSettings
from specserve.runtime.engine.runner import Segment
from specserve.runtime.text.tokenizer import Tokenizer
from support.commands import SPECSERVE, serving, write_recipe
from support.machines import GpuMachine

pytestmark = pytest.mark.slow

IN_PROCESS = [(FIRST, "cpu"), (FIRST, "torch"), *((SECOND, name) for name in ("cpu", "torch", "head", "format-1"))]
ON_A_GPU = [(version, name) for version in (FIRST, SECOND) for name in ("tensorrt", "llmapi")]
# The first release recorded no answers from llmapi. Its cpu runtime had a float32 KV cache, so near-ties may differ.
ANSWERS_OF = {(FIRST, "llmapi"): (SECOND, "llmapi"), (FIRST, "cpu"): (SECOND, "format-1")}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with GpuMachine(tmp_path_factory.mktemp("machine")).active() as machine:
        yield machine


def state_of(folder):
    return record_files(folder), {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def record_again(root):
    manifest = json.loads((root / "manifest.json").read_text())
    files = {name: record for name, record in record_files(root).items() if name in manifest["files"]}
    (root / "manifest.json").write_text(json.dumps(manifest | {"files": files}))


def with_engines_for_todays_stand_in(root, tmp_path):
    """A stand-in's engine is a zipped cpu engine, and those of the first release have format 1."""
    root = shutil.copytree(root, tmp_path / "repo")
    for engine in root.glob("*/1/rank0.engine"):
        old, new = (tmp_path / engine.parts[-3] / age for age in ("old", "new"))
        zipfile.ZipFile(engine).extractall(old)
        convert_engine(old, new)
        shutil.move(shutil.make_archive(new, "zip", new), engine)
        config = json.loads(engine.with_name("config.json").read_text())
        config["pretrained_config"]["max_position_embeddings"] = 4096  # Every real engine has this.
        engine.with_name("config.json").write_text(json.dumps(config))
    record_again(root)
    return root


def upgraded(root, tmp_path):
    snapshots.take_snapshot(root, snapshot := tmp_path / "snapshot")
    upgrade_snapshot(snapshot, Manifest.read(root))
    return snapshot


def assert_served_as_recorded(root, version, name):
    before = state_of(root)
    with serving(root) as server, Client(server.url) as client:
        assert_same_answers(client, *ANSWERS_OF.get((version, name), (version, name)))
        # Neither release had this option, so it shows today's runtime and today's tensors.
        assert client.generate("Hi", max_tokens=2, end_id=-1, cache_salt="a").usage.completion_tokens == 2
        if "prediction" in client.describe().options:
            reply = client.generate("Hi", regex="[ab]{12}", draft_tokens=0)
            again = client.generate("Hi", regex="[ab]{12}", draft_tokens=3, prediction=reply.text)
            assert (again.text, again.usage.accepted_prediction_tokens > 5) == (reply.text, True)
        assert not [line for line in server.stderr.splitlines() if "Warning" in line and "cores busy" not in line]
    assert state_of(root) == before


@pytest.mark.parametrize(("version", "name"), IN_PROCESS)
def test_it_is_served(releases, version, name):
    assert_served_as_recorded(releases[version] / "repositories" / name, version, name)


@pytest.mark.parametrize(("version", "name"), IN_PROCESS)
def test_it_runs_in_process(releases, version, name):
    before = state_of(root := releases[version] / "repositories" / name)
    with LocalClient(root) as client:
        for length in (0, 3):
            assert_same_answers(client, *ANSWERS_OF.get((version, name), (version, name)), draft_tokens=length)
    assert state_of(root) == before


def test_the_first_releases_cpu_answers_change_only_at_near_ties(stored, tmp_path):
    model = upgraded(stored / "repositories/cpu", tmp_path) / "tiny/1"
    runner, tokenizer = CpuRunner(model / "target", 128, 1), Tokenizer(model / "tokenizer")
    for answer in recorded("answers")["cpu"]["greedy"]:
        tokens = answer["token_ids"]
        (logits,) = runner.forward([Segment(0, 0, tokenizer.encode(answer["prompt"], 127) + tokens[:-1], 16)])
        assert (logits.max(axis=1) - logits[range(16), tokens]).max() < 0.01 * logits.std()


@pytest.mark.full
@pytest.mark.parametrize("version", [FIRST, SECOND])
def test_a_real_model_that_the_release_builds_is_served(releases, tmp_path, version):
    (stand_ins := tmp_path / "site").mkdir()
    (stand_ins / "onnxruntime.py").touch()  # Each release looks for it, and neither builds with it.
    variables = environment_of(releases[version] / "source", stand_ins) | {"SPECSERVE_CACHE": str(tmp_path / "cache")}
    command = [*SPECSERVE, "build", write_recipe(tmp_path, SMOLLM2), "--out", root := tmp_path / "repo"]
    subprocess.run(command, env=variables, cwd=tmp_path, check=True)
    assert Manifest.read(root).built_by == f"specserve {version}"
    assert (root / "tiny/1/target/weights.bin").stat().st_size > 2 * snapshots.COPIED_BYTES
    before, question = state_of(root), [{"role": "user", "content": "What is the capital of France?"}]
    with serving(root) as server, Client(server.url) as client:
        reply = client.generate(question, max_tokens=24, cache_salt="a")
    assert reply.text.startswith("The capital of France is Paris")
    with LocalClient({"backend": "cpu", "target": {"model": SMOLLM2, "quantization": "int8"}}) as today:
        assert today.generate(question, max_tokens=24).token_ids == reply.token_ids
    assert state_of(root) == before


def test_a_request_at_the_end_of_the_context_does_not_fail_its_batch(stored):
    with serving(stored / "repositories/cpu") as server, Client(server.url) as client:
        prompts = ["x" * 120, "y" * 3, "z" * 60] * 2
        replies = client.generate_many(prompts, end_id=-1, draft_tokens=8)
        assert [reply.usage.prompt_tokens + reply.usage.completion_tokens for reply in replies] == [128] * 6


def test_nothing_is_written_through_a_snapshots_links(releases, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "COPIED_BYTES", -1)
    for version, name in [*IN_PROCESS, *ON_A_GPU]:
        before = state_of(root := releases[version] / "repositories" / name)
        (folder := tmp_path / version / name).mkdir(parents=True)
        snapshot = upgraded(root, folder)
        assert not (snapshot / "tiny/1/model.py").is_symlink()
        assert (snapshot / "tiny/1/tokenizer/tokenizer.json").is_symlink()
        assert state_of(root) == before


def test_settings_that_were_tuned_by_hand_stay(stored, tmp_path):
    root = shutil.copytree(stored / "repositories/tensorrt", tmp_path / "repo")
    for model in ("tiny", "tiny_target"):
        with (root / model / "config.pbtxt").open("a") as config:
            config.write('parameters { key: "mine" value { string_value: "kept" } }\n')
    snapshot = upgraded(root, tmp_path)
    for model, added in (("tiny", "json_schema"), ("tiny_target", "embedding_bias")):
        assert added not in [tensor.name for tensor in stored_config(root / model).input]
        assert added in [tensor.name for tensor in stored_config(snapshot / model).input]
        assert stored_config(snapshot / model).parameters["mine"].string_value == "kept"


@pytest.mark.parametrize("version", [FIRST, SECOND])
def test_its_draft_engine_stops_streaming_and_gets_graphs(releases, tmp_path, version):
    snapshot = upgraded(releases[version] / "repositories/tensorrt", tmp_path)
    target, draft = stored_config(snapshot / "tiny_target"), stored_config(snapshot / "tiny_draft")
    assert target.model_transaction_policy.decoupled
    assert "cuda_graph_mode" not in target.parameters
    assert not draft.model_transaction_policy.decoupled
    assert draft.parameters["cuda_graph_mode"].string_value == "true"
    assert draft.parameters["cuda_graph_cache_size"].string_value == str(draft.max_batch_size)


@pytest.mark.parametrize("version", [FIRST, SECOND])
@pytest.mark.parametrize(("pool", "kv_tokens"), [("640", 640), ("${max_tokens_in_paged_kv_cache}", None)])
def test_an_engines_limits_are_read_from_its_own_files(releases, tmp_path, version, pool, kv_tokens):
    root = shutil.copytree(releases[version] / "repositories/tensorrt", tmp_path / "repo")
    config, engine = stored_config(root / "tiny_draft"), root / "tiny_draft/1/config.json"
    config.parameters["max_tokens_in_paged_kv_cache"].string_value = pool
    config.parameters["cuda_graph_mode"].string_value = "false"
    write_config(config, root)
    built = json.loads(engine.read_text())
    engine.write_text(json.dumps(built | {"build_config": built["build_config"] | {"max_num_tokens": 300}}))
    snapshot = upgraded(root, tmp_path)
    settings = Manifest.read(snapshot).draft.settings_as(TensorRtSettings)
    assert (settings.kv_tokens, settings.max_num_tokens) == (kv_tokens, 300)
    assert stored_config(snapshot / "tiny_draft").parameters["cuda_graph_mode"].string_value == "false"


@pytest.mark.parametrize("backend", ["torch", "llmapi"])
def test_rope_settings_that_some_loaders_misread_are_settled(stored, tmp_path, backend):
    root = shutil.copytree(stored / "repositories" / backend, tmp_path / "repo")
    config = json.loads((root / "tiny/1/target/config.json").read_text())
    config.pop("rope_theta", None)
    (root / "tiny/1/target/config.json").write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 500}}))
    assert json.loads((upgraded(root, tmp_path) / "tiny/1/target/config.json").read_text())["rope_theta"] == 500


def test_only_a_repository_with_older_code_is_upgraded(releases, tiny_repository):
    older = Manifest.read(releases[SECOND] / "repositories/cpu")
    assert is_older(older)
    assert is_older(replace(older, built_by=f"specserve {specserve.__version__}"))
    assert not is_older(replace(older, built_by="specserve 99.0"))
    assert not is_older(Manifest.read(tiny_repository))


def test_it_is_served_where_no_cache_can_be_written(releases, tmp_path):
    (tmp_path / "file").touch()
    variables = os.environ | {"SPECSERVE_CACHE": str(tmp_path / "file/cache")}
    with serving(releases[SECOND] / "repositories/format-1", env=variables) as server, Client(server.url) as client:
        assert_same_answers(client, SECOND, "format-1")


def test_a_damaged_graph_is_named(stored, tmp_path):
    root = shutil.copytree(stored / "repositories/cpu", tmp_path / "repo")
    (root / "tiny/1/target/model.onnx").write_bytes(b"not a graph")
    record_again(root)
    with pytest.raises(RepositoryError, match=r"tiny/1/target cannot be loaded: model\.onnx is not an ONNX graph"):
        LocalClient(root)


@pytest.mark.parametrize(("version", "name"), ON_A_GPU)
def test_it_is_served_on_a_gpu(releases, machine, tmp_path, version, name):
    root = releases[version] / "repositories" / name
    if (version, name) == (FIRST, "tensorrt"):
        root = with_engines_for_todays_stand_in(root, tmp_path)
    assert_served_as_recorded(root, version, name)


def test_the_first_releases_engines_take_a_bias(stored, machine, tmp_path):
    root = with_engines_for_todays_stand_in(stored / "repositories/tensorrt", tmp_path)
    with serving(root) as server, Client(server.url) as client:
        assert client.generate("Hi", **GREEDY, logit_bias={40: 100}).token_ids == [40] * GREEDY["max_tokens"]


@pytest.mark.parametrize("backend", recorded("launch"))
def test_its_launch_keeps_every_variable_and_flag(stored, machine, backend):
    then, now = recorded("launch")[backend], launch_words(stored / "repositories" / backend)
    resized = "--backend-config=python,thread-pool-size=128"  # It now follows the batch size.
    assert [word for word in then if word not in now] == [resized] * (resized in then)
    assert [word for word in now if word in ("mpirun", "tritonserver")] == [
        word for word in then if word in ("mpirun", "tritonserver")
    ]
