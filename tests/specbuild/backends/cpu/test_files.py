"""What a cpu repository stores, and what happens when that is damaged or is for another machine."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from specbuild import LocalClient
from specserve import SpecserveError
from specserve.runtime.api.manifest import Manifest, RepositoryError
from specserve.runtime.backends.cpu import ENGINE_FORMAT
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.commands import build_repository

GENERATE = "import sys, specbuild; print(specbuild.LocalClient(sys.argv[1]).generate('Hi', max_tokens=9).token_ids)"


@pytest.fixture
def repository(tmp_path, tiny_repository):
    return shutil.copytree(tiny_repository, tmp_path / "repo")


@pytest.fixture
def int8_repository(tmp_path, tiny_target):
    return build_repository(tmp_path / "int8", {"model": str(tiny_target), "quantization": "int8"})


@pytest.fixture
def int4_repository(tmp_path, tiny_target):
    return build_repository(tmp_path / "int4", {"model": str(tiny_target), "quantization": "int4"})


def load(repository):
    return CpuRunner(repository / "tiny/1/target", 256, 1)


def in_a_new_process(repository, program=GENERATE):
    return subprocess.run([sys.executable, "-c", program, repository], capture_output=True, text=True)


def test_the_repository_carries_its_kernels_and_their_source_and_needs_no_compiler(tiny_repository):
    files = Manifest.read(tiny_repository).files
    assert {"tiny/1/kernels/kernels.so", "tiny/1/_specserve_runtime/backends/cpu/kernels/forward.c"} <= files.keys()
    without_compiler = "import specserve.runtime.backends.cpu.compiler as c; del c.run_compiler; " + GENERATE
    assert in_a_new_process(tiny_repository, without_compiler).stdout.count(",") == 8


def test_kernels_for_another_kind_of_machine_are_compiled_again(repository, tiny_repository):
    record, library = (repository / f"tiny/1/kernels/kernels.{kind}" for kind in ("json", "so"))
    record.write_text(record.read_text().replace("linux", "macos"))
    library.write_bytes(bytes(library.stat().st_size))
    with LocalClient(tiny_repository) as client:
        assert in_a_new_process(repository).stdout == f"{client.generate('Hi', max_tokens=9).token_ids}\n"


def test_damaged_kernels_are_never_loaded(repository):
    library = repository / "tiny/1/kernels/kernels.so"
    code = bytearray(library.read_bytes())
    code[len(code) // 2] ^= 1
    library.write_bytes(code)
    with pytest.raises(RepositoryError, match=r"kernels is damaged.*SHA-256"):
        LocalClient(repository)


@pytest.mark.parametrize("which", ["repository", "int8_repository", "int4_repository"])
def test_any_wrong_size_in_an_engine_is_an_error(request, which):
    repository = request.getfixturevalue(which)
    path = repository / "tiny/1/target/engine.json"
    spec = json.loads(path.read_text())
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_size")
    changes = [{key: value} for key in sizes for value in (spec[key] + 1, spec[key] * 2, 0, -1, 2**64 + spec[key], "x")]
    changes += [{"windows": []}, {"windows": [None]}, {"windows": [None] * 3}, {"windows": [-1, 1]}, {"inv_freq": [1]}]
    changes += [{"norm_epsilon": -1}, {"tensors": []}, {"version": "2"}]
    for name, place in spec["tensors"].items():
        wrong = [{"shape": [place["shape"][0] - 1, *place["shape"][1:]]}, {"offset": 2**40}, {"dtype": "object"}]
        changes += [{"tensors": spec["tensors"] | {name: place | change}} for change in wrong]
        changes.append({"tensors": {key: value for key, value in spec["tensors"].items() if key != name}})
    for change in changes:
        path.write_text(json.dumps(spec | change))
        with pytest.raises(RepositoryError, match="cannot be loaded"):
            load(repository)
    path.write_text(json.dumps(spec | {"version": ENGINE_FORMAT + 1}))
    with pytest.raises(RepositoryError, match="Upgrade specserve"):
        load(repository)


@pytest.mark.parametrize(
    ("which", "damage"),
    [
        ("repository", "cut short"),
        ("repository", "empty"),
        ("repository", "missing"),
        ("int8_repository", "random"),
        ("int4_repository", "random"),
        ("int4_repository", "cut short"),
    ],
)
def test_damaged_weights_are_an_error(request, which, damage):
    repository = request.getfixturevalue(which)
    path = repository / "tiny/1/target/weights.bin"
    whole = path.read_bytes()
    path.unlink()
    if damage != "missing":
        contents = {"cut short": whole[:-1], "empty": b"", "random": np.random.default_rng(0).bytes(len(whole))}
        path.write_bytes(contents[damage])
    with pytest.raises(RepositoryError, match="cannot be loaded"):
        load(repository)


@pytest.mark.parametrize("kernels", ["", "portable"])
@pytest.mark.parametrize(
    ("which", "tensor"),
    [
        ("repository", "mlp_norm"),
        ("int8_repository", "mlp_norm"),
        ("int8_repository", "qkv.scales"),
        ("int4_repository", "qkv.scales"),
        ("int4_repository", "down.balance"),
    ],
)
def test_a_nan_in_an_engine_reaches_the_logits_and_is_not_rounded_away(request, monkeypatch, which, tensor, kernels):
    repository = request.getfixturevalue(which)
    monkeypatch.setenv("SPECSERVE_KERNELS", kernels)
    folder = repository / "tiny/1/target"
    place = json.loads((folder / "engine.json").read_text())["tensors"][f"layers.0.{tensor}"]
    with (folder / "weights.bin").open("r+b") as file:
        file.seek(place["offset"] + 4 * (place["shape"][0] - 1))  # The last output of `qkv` is a value.
        file.write(np.float32("nan").tobytes())
    with LocalClient(repository) as client, pytest.raises(SpecserveError, match="not finite"):
        client.generate("Hi")


def test_the_instruction_set_can_be_chosen(tiny_repository, monkeypatch):
    monkeypatch.setenv("SPECSERVE_KERNELS", "portable")
    assert load(tiny_repository).instruction_set == "portable"
    monkeypatch.setenv("SPECSERVE_KERNELS", "sse9")
    with pytest.raises(SpecserveError, match=r"'sse9', but this processor runs .*portable"):
        load(tiny_repository)


def test_the_threads_sleep_when_there_is_no_pass(tiny_repository):
    engine, before = load(tiny_repository), {thread.id for thread in psutil.Process().threads()}
    engine.threads = 12  # more than any other test uses, so that some are new
    engine.forward([Segment(0, 0, range(64), 1)])
    started = {thread.id for thread in psutil.Process().threads()} - before
    assert started

    def awake():
        states = (Path(f"/proc/self/task/{each}/stat").read_text().rpartition(") ")[2][0] for each in started)
        return [state for state in states if state != "S"]

    deadline = time.monotonic() + 30
    while awake() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not awake()
