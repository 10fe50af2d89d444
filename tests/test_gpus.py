"""Finding this machine's GPUs, and knowing models by name."""

import inspect
import json
import runpy
import subprocess
import sys

import psutil
import pytest

from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.server import Server
from specserve.machine.gpu_catalog import KNOWN_GPUS, gpu_named
from specserve.machine.nvml import device_names, visible_gpus
from support.commands import build_repository, cli, write_recipe
from support.machines import A10, GB10, H100, STANDINS, sliced

CARD, PCIE = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe, 81559, 9.0"
MIXED = [sliced(H100, "1c.3g.40gb", "1c.3g.40gb", None, "1g.10gb"), A10]


def admit(repository):
    return Server(repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0))


def record_gpu_name(repository, name):
    manifest = repository / "manifest.json"
    manifest.write_text(manifest.read_text().replace(json.dumps(CARD), json.dumps(name)))


def test_the_stand_in_has_the_real_librarys_names_and_parameters():
    import pynvml

    standin = {
        name: value for name, value in runpy.run_path(STANDINS / "nvml/pynvml.py").items() if "nvml" in name.lower()
    }
    assert len(standin) > 15
    for name, value in standin.items():
        real = getattr(pynvml, name)
        if inspect.isfunction(value):
            assert len(inspect.signature(value).parameters) == len(inspect.signature(real).parameters), name
        elif isinstance(value, int):
            assert value == real


@pytest.mark.parametrize(
    ("gpus", "driver", "visible", "expected"),
    [
        ([H100, A10], "590.44", None, "0,1"),
        ([H100, A10], "590.44", "1, 0", "1,0"),
        ([H100, A10], "590.44", "GPU-1,0", "1,0"),
        ([H100, A10], "590.44", "1,-1,0", "1"),
        ([H100, A10], "590.44", "1,2,0", "1"),
        ([H100, A10], "590.44", "GPU-", ""),
        ([H100, A10], "590.44", "0,0", ""),
        ([H100, A10], "590.44", "", ""),
        ([None, A10], "590.44", None, "0"),
        ([], "590.44", None, ""),
        (MIXED, "590.44", None, "MIG-00def,MIG-03def,GPU-1abc"),
        (MIXED, "590.44", "MIG-03def", "MIG-03def"),
        (MIXED, "590.44", "MIG-01,MIG-00,GPU-1", "MIG-01def,GPU-1abc"),
        (MIXED, "590.44", "MIG-GPU-0abc/1/1", "MIG-01def"),
        (MIXED, "590.44", "GPU-0", "MIG-00def"),
        (MIXED, "550.54", None, "MIG-00def"),
        (MIXED, "550.54", "GPU-1,MIG-03def,MIG-00def", "MIG-03def"),
        (MIXED, "550.54", "1", "GPU-1abc"),
        ([sliced(H100)], "590.44", None, ""),
    ],
)
def test_devices_are_numbered_as_cuda_numbers_them(machine, monkeypatch, gpus, driver, visible, expected):
    machine.fit(gpus=gpus, driver=driver)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = visible_gpus()
    assert device_names(range(len(found))) == expected
    for name, gpu in [(device_names([number]), gpu) for number, gpu in enumerate(found)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name)
        assert visible_gpus() == [gpu]


def test_a_child_is_on_the_same_machine(machine):
    code = "from specserve.machine.nvml import visible_gpus; print(visible_gpus())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(visible_gpus())
    assert [(gpu.name, gpu.sm) for gpu in visible_gpus()] == [(CARD, 90)] * 2


def test_unified_memory_is_the_hosts(machine, tmp_path, tiny_target):
    machine.fit(gpus=[GB10])
    (gpu,) = visible_gpus()
    assert (gpu.name, gpu.sm) == ("NVIDIA GB10", 121)
    assert gpu.memory_gib == pytest.approx(psutil.virtual_memory().total / 2**30, rel=0.01)
    assert admit(build_repository(tmp_path, tiny_target, backend="llmapi")).manifest.gpus == [0]


def test_an_engine_is_planned_for_built_on_and_tied_to_its_slice(machine, tmp_path, tiny_target, monkeypatch):
    machine.fit(gpus=[sliced(H100, "3g.40gb", "1g.10gb", "1g.10gb")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-01def,MIG-02def")
    recipe, repository = write_recipe(tmp_path, tiny_target, backend="tensorrt"), tmp_path / "repo"
    assert "GiB of 9.8" in cli("build", recipe, "--out", repository).stderr
    assert {call["gpus"] for call in machine.calls("convert")} == {"MIG-01def"}
    assert admit(repository).manifest.engines[0].tensorrt.gpu_name == f"{CARD} MIG 1g.10gb"
    two = write_recipe(tmp_path, {"model": str(tiny_target), "tensor_parallel": 2}, backend="tensorrt")
    assert "cannot span MIG slices" in cli("build", two, "--out", tmp_path / "two", status=1).stderr

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "CUDA_VISIBLE_DEVICES=MIG-00def,MIG-01def,MIG-02def " in cli("serve", repository, "--dry-run").stdout
    with pytest.raises(LaunchError, match=r"MIG 1g\.10gb, but GPU 0 is .* MIG 3g\.40gb"):
        admit(repository)
    machine.fit()
    with pytest.raises(LaunchError, match=rf"MIG 1g\.10gb, but GPU 0 is {CARD}\."):
        admit(repository)


def test_the_names_that_older_manifests_hold_are_still_served(machine, tmp_path, tiny_target, capsys, monkeypatch):
    monkeypatch.setattr("specserve.machine.checks.cpu_count", lambda: 64)
    repository = build_repository(tmp_path, tiny_target, backend="tensorrt")
    original = (repository / "manifest.json").read_text()

    def serves(name, gpu):
        (repository / "manifest.json").write_text(original)
        record_gpu_name(repository, name)
        machine.fit(gpus=[gpu])
        try:
            return bool(admit(repository))
        except LaunchError:
            return False

    assert serves("H100", PCIE)
    assert serves("H100-PCIe", PCIE)
    assert serves("NVIDIA H100 PCIe", PCIE)
    assert serves("A100-80GB", "NVIDIA A100 80GB PCIe, 81920, 8.0")
    assert serves("RTX-4090", "NVIDIA GeForce RTX 4090 Laptop GPU, 16376, 8.9")
    assert not serves(CARD, PCIE)
    assert not serves("H100-PCIe", H100)
    assert not serves("H100", "NVIDIA H100 NVL, 95830, 9.0")
    assert not capsys.readouterr().err
    assert serves(CARD, sliced(H100, "3g.40gb"))
    assert "Unless it was built on such a slice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "name", "gb_per_second"),
    [
        (CARD, "H100", 3350),
        ("h100-sxm5-80gb", "H100", 3350),
        ("NVIDIA H100 PCIe", "H100-PCIe", 2000),
        ("NVIDIA H200 NVL", "H200-NVL", 4800),
        ("NVIDIA A100-PCIE-40GB", "A100-PCIe-40GB", 1555),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe-80GB", 1935),
        ("Tesla T4", "T4", 320),
        ("NVIDIA L40", "L40", 864),
        ("NVIDIA GH200 480GB", "GH200", 4000),
        ("NVIDIA GH200 144G HBM3e", "GH200-144G", 4900),
        ("NVIDIA GB10", "GB10", 273),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX-4090-Laptop", 576),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "RTX-5090-Laptop", 896),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX-PRO-6000", 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX-PRO-6000-Max-Q", 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000-Server", 1597),
        (f"{CARD} MIG 3g.40gb", "H100-MIG-3g.40gb", 3350 / 2),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", "RTX-PRO-6000-Server-MIG-1g.24gb", 1597 / 4),
    ],
)
def test_each_model_has_its_own_figures(given, name, gb_per_second):
    assert (gpu_named(given).name, gpu_named(given).gb_per_second) == (name, gb_per_second)
    assert gpu_named(name) == gpu_named(given)


def test_our_names_mean_themselves():
    assert [gpu_named(gpu.name.lower()) for gpu in KNOWN_GPUS] == KNOWN_GPUS


def test_a_slice_has_its_share_of_the_card():
    gpu = gpu_named("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb")
    assert 17 < gpu.memory_gib <= 19.5
    assert gpu.teraflops == pytest.approx(312 / 7)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 3090 Laptop GPU",
        "NVIDIA GeForce RTX 5090 D v2",
        "NVIDIA A10-4Q",
        "NVIDIA H100 96GB HBM3",
        "NVIDIA RTX 6000 Ada Generation",
        "NVIDIA A30 MIG 1g.6gb",
        "H100 MIG 7g.800gb",
    ],
)
def test_an_unknown_variant_is_not_taken_for_a_known_model(name):
    assert gpu_named(name) is None
