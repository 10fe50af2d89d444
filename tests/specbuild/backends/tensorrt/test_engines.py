"""`convert`, `engines`, `build` and `cache`, against the stand-ins for TensorRT-LLM's tools."""

import json
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from specbuild.recipe import trtllm_options as flags
from specserve.runtime.api.manifest import Manifest
from support.checkpoints import write_checkpoint
from support.commands import SPECSERVE, cli, write_recipe
from support.machines import A10, H100, STANDINS


def build(tmp_path, target, draft=None, *options, command="build", status=0, **keys):
    recipe = write_recipe(tmp_path, target, draft, backend="tensorrt", **keys)
    result = cli(command, recipe, "--out", tmp_path / command, "--json", *options, status=status)
    return result.stderr if status else json.loads(result.stdout)


def engine_config(tmp_path, role):
    return json.loads((tmp_path / f"build/tiny_{role}/1/config.json").read_text())


def test_only_the_target_takes_drafts_and_both_get_paged_context_attention(machine, tmp_path, tiny_target, tiny_draft):
    limits = {"max_seq_len": 1024, "max_batch_size": 20}
    target = {"model": str(tiny_target), "tensor_parallel": 2, "build_flags": ["--multiple_profiles=enable"]}
    draft = {"model": str(tiny_draft), "gpus": [1], "dtype": "bfloat16", "max_seq_len": 512}
    build(tmp_path, target, draft, limits=limits, speculation={"max_draft_tokens": 5})

    assert [(call["rank"], call["gpus"]) for call in machine.calls("convert")] == [(0, "0,1"), (1, "0,1"), (0, "1,0")]
    first, second = machine.calls("build")
    names = ("speculative_decoding_mode", "max_draft_len", "max_seq_len", "max_num_tokens", "multiple_profiles")
    assert [first["options"][name] for name in names] == ["draft_tokens_external", 5, 1024, 16384, "enable"]
    assert [second["options"][name] for name in names] == [None, 0, 512, 10240, "disable"]
    assert (first["warm_timing_cache"], second["warm_timing_cache"]) == (False, True)
    assert engine_config(tmp_path, "draft")["pretrained_config"]["dtype"] == "bfloat16"
    manifest = Manifest.read(tmp_path / "build")
    assert [entry.tensorrt.gpus for entry in manifest.engines] == [[0, 1], [1]]
    assert "count: 3" in (tmp_path / "build/tiny/config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("keys", "algorithm", "route"),
    [
        ({"quantization": "int8"}, "W8A16", "from_hugging_face"),
        ({"quantization": "int4"}, "W4A16", "from_hugging_face"),
        ({"quantization": "fp8", "kv_cache_quantization": "fp8", "tensor_parallel": 2}, "FP8", "quantize"),
        ({"quantization": "awq"}, "W4A16_AWQ", "quantize"),
    ],
)
def test_quantizations(machine, tmp_path, keys, algorithm, route):
    # Upstream would take this path for a vision model's, and would run the code.
    folder = tmp_path / "avila's prompt [1]"
    write_checkpoint(folder, hidden_size=128, shards=2, auto_map={"AutoConfig": "mine.Config"})
    (folder / "consolidated.safetensors").write_text("a second copy of the weights")
    (tmp_path / "texts.csv").write_text("\ufefftext\r\nfirst\r\n\r\nsecond é\r\n")
    calibration = {"calibration": "texts.csv"} if route == "quantize" else {}
    build(tmp_path, {"model": str(folder), **keys, **calibration})

    (call,) = machine.calls("convert")
    assert (call["route"], call.get("texts")) == (route, ["first\n\nsecond é"] if calibration else None)
    model = engine_config(tmp_path, "target")["pretrained_config"]
    assert (model["quantization"]["quant_algo"], model["logits_dtype"]) == (algorithm, "float32")
    assert Manifest.read(tmp_path / "build").target.tensorrt.padded_vocab_size == (320 if "AWQ" in algorithm else 264)


def test_calibration_samples_have_one_length_and_come_from_all_through_the_file(machine, tmp_path):
    (tmp_path / "texts.txt").write_text("".join(f"{kind} {'x' * (n % 90)}\n" for kind in "AB" for n in range(3000)))
    model = write_checkpoint(tmp_path / "model", hidden_size=128)
    build(tmp_path, {"model": str(model), "quantization": "awq", "calibration": "texts.txt"})
    samples = machine.calls("convert")[0]["texts"]
    assert (len(samples), len(set(map(len, samples))), "A" in samples[0], "B" in samples[-1]) == (32, 1, True, True)


def test_rope_settings_written_by_transformers_5_reach_the_converter(machine, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    build(tmp_path, write_checkpoint(tmp_path / "model", rope_parameters={**rope, "rope_theta": 5e5}))
    model = engine_config(tmp_path, "target")["pretrained_config"]
    assert (model["rotary_base"], model["rotary_scaling"]) == (5e5, rope)


def test_the_key_covers_weights_options_release_and_gpu(machine, tmp_path):
    def is_hit(**keys):
        return build(tmp_path, {"model": str(tmp_path / "model"), **keys})["engines"]["target"]["cache_hit"]

    write_checkpoint(tmp_path / "model")
    assert [is_hit(), is_hit(), is_hit(gpus=[1])] == [False, True, True]
    assert not is_hit(build_flags="--use_fused_mlp disable")
    assert len(machine.calls("convert")) == 1  # a build flag does not convert again
    machine.fit(version="1.2.0")
    assert not is_hit()
    machine.fit(gpus=[A10])
    assert not is_hit()
    write_checkpoint(tmp_path / "model", seed=1)
    assert not is_hit()


def test_each_stage_reuses_the_one_before(machine, tmp_path, tiny_target):
    assert not build(tmp_path, tiny_target, command="convert")["checkpoints"]["target"]["cache_hit"]
    assert (tmp_path / "convert/target/rank0.safetensors").is_file()
    assert machine.calls("build") == []
    build(tmp_path, tiny_target, command="engines")
    assert (tmp_path / "engines/target/rank0.engine").is_file()
    report = build(tmp_path, tiny_target)["engines"]["target"]
    assert report["cache_hit"]
    assert Path(report["path"], "rank0.engine").is_file()
    assert (len(machine.calls("convert")), len(machine.calls("build"))) == (1, 1)


@pytest.mark.parametrize("step", ["convert", "build"])
def test_a_failed_child_gives_its_last_lines_and_its_log(machine, tmp_path, tiny_target, step):
    with machine.fault(step, "crash"):
        message = build(tmp_path, tiny_target, status=1)
    assert "failed with status 3" in message
    assert "CUDA out of memory" in message
    assert "line 5\n" not in message
    assert "line 5\n" in Path(re.search(r"The whole log is (.+)", message)[1]).read_text()
    assert not (tmp_path / "build").exists()


def test_an_engine_that_is_not_what_was_asked_for_is_refused_and_not_cached(machine, tmp_path, tiny_target):
    with machine.fault("build", "undo"):
        assert "use_paged_context_fmha is false, but must be true" in build(tmp_path, tiny_target, status=1)
    assert not build(tmp_path, tiny_target)["engines"]["target"]["cache_hit"]


def test_a_killed_build_takes_its_child_along_and_is_pruned_only_once_dead(machine, tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, backend="tensorrt")
    with (
        machine.fault("build", "hang"),
        subprocess.Popen([*SPECSERVE, "build", recipe, "--out", tmp_path / "o"]) as job,
    ):
        while not (calls := machine.calls("build")):
            assert job.poll() is None
            time.sleep(0.05)
        assert json.loads(cli("cache", "prune", "--all", "--json").stdout)["removed"] == []
        child = psutil.Process(calls[0]["pid"])
        job.kill()
    assert not [p for p in psutil.wait_procs([child], 2)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert {entry["kind"] for entry in json.loads(cli("cache", "prune", "--json").stdout)["removed"]} == {"unfinished"}
    assert not build(tmp_path, tiny_target)["engines"]["target"]["cache_hit"]


def test_the_cache_lists_and_prunes_by_age_and_size(tmp_path, cache_folder):
    def listed():
        return json.loads(cli("cache", "list", "--json").stdout)["entries"]

    for days in (30, 3, 0):
        recipe = write_recipe(tmp_path, write_checkpoint(tmp_path / f"model-{days}", seed=days))
        report = json.loads(cli("build", recipe, "--out", tmp_path / f"out-{days}", "--json").stdout)
        path = report["engines"]["target"]["path"]
        os.utime(Path(path).with_name("entry.json"), (0, time.time() - days * 86400))
    (kernels,) = (entry for entry in listed() if entry["kind"] == "cpu kernels")
    os.utime(cache_folder / "v1" / kernels["key"] / "entry.json", (0, time.time() - 8 * 86400))
    assert "4 entries" in cli("cache").stdout
    cli("cache", "prune", "--older-than", 7)
    assert [Path(entry["label"]).name for entry in listed()] == ["model-3", "model-0"]
    cli("cache", "prune", "--max-size", 1.5 * listed()[0]["size"] / 2**30)
    assert [Path(entry["label"]).name for entry in listed()] == ["model-0"]
    cli("cache", "prune", "--all")
    assert listed() == []
    assert (tmp_path / "out-0/tiny/1/target/weights.bin").stat().st_size


@pytest.mark.parametrize(
    ("version", "gpus", "message"),
    [
        (None, [H100], "TensorRT-LLM is not installed"),
        ("1.3.0rc22", [H100], "1.3.0rc22 builds no engines; 1.2.1 is the last release that does"),
        ("0.21.0", [H100], "too old"),
        ("1.2.1", [], "No NVIDIA GPU"),
    ],
)
def test_a_machine_that_cannot_build_is_told_the_way_forward(machine, tmp_path, tiny_target, version, gpus, message):
    machine.fit(version, gpus)
    said = build(tmp_path, tiny_target, status=1)
    assert message in said
    assert "tritonserver:26.07-trtllm-python-py3" in said
    assert "--backend cpu" in said


def test_the_gpus_must_be_those_of_the_recipe(machine, tmp_path, tiny_target, monkeypatch):
    two = {"model": str(tiny_target), "tensor_parallel": 2}
    assert "gpu is L4, but this machine has NVIDIA H100" in build(tmp_path, tiny_target, gpu="L4", status=1)
    machine.fit(gpus=["NVIDIA GeForce RTX 4090 Laptop GPU, 16376, 8.9"])
    assert "gpu is RTX-4090, but this machine has" in build(tmp_path, tiny_target, gpu="RTX-4090", status=1)
    machine.fit(gpus=["NVIDIA H100 PCIe, 81559, 9.0"])
    assert build(tmp_path, tiny_target, gpu="H100 in our rack")["engines"]
    machine.fit(gpus=[H100, A10])
    assert "cannot span NVIDIA A10 and NVIDIA H100" in build(tmp_path, two, status=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1")
    assert "uses GPU 1, but only 1 are visible" in build(tmp_path, two, status=1)


def test_a_dry_run_needs_no_gpu_or_weights_and_prints_the_real_commands(machine, tmp_path, tiny_target):
    bare = write_checkpoint(tmp_path / "bare", weights=False)
    (bare / "model.safetensors").unlink()
    machine.fit(version=None, gpus=[])
    steps = build(tmp_path, bare, bare, "--dry-run")["steps"]
    commands = [shlex.split(step) for step in steps if not step.startswith("#")]
    assert [command[2].rpartition(".")[2] for command in commands] == [
        "converter",
        "target-checkpoint",
        "converter",
        "draft-checkpoint",
    ]
    assert not (tmp_path / "build").exists()

    machine.fit()
    build(tmp_path, tiny_target)
    ran = machine.calls("build")[0]["options"]
    printed = dict(zip(commands[1][9::2], commands[1][10::2], strict=True))
    assert printed == {flag: str(ran[flag[2:]]) for flag in printed}
    assert "--max_draft_len" in printed


def test_every_extra_flag_that_we_allow_is_in_the_contract():
    contract = json.loads((STANDINS / "contract.json").read_text())["trtllm_build_flags"]
    for flag, choices in flags._ALLOWED.items():
        assert contract[flag]["takes_value"] == (choices != ())
        assert set(contract[flag]["choices"] or ()) == (set() if choices is int else set(choices)), flag
