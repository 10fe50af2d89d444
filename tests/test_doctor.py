"""`specserve doctor`, on this machine and on ones made of stand-ins."""

import json
import sys

import pytest

from support.commands import cli
from support.machines import GpuMachine, write_script


def doctor(*options, status=0):
    return json.loads(cli("doctor", "--json", *options, status=status).stdout)


def serving_backends(report):
    return {name for name, backend in report["backends"].items() if backend["serves"]}


def cuda_torch(folder, monkeypatch):
    (folder / "torch.py").write_text(
        "from types import SimpleNamespace as N\n__version__ = '2.6.0+cu124'\n"
        "version, cuda = N(cuda='12.4'), N(is_available=lambda: True, device_count=lambda: 1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_this_machine():
    report = doctor("--backend", "cpu")
    assert {"cpu", "torch"} <= serving_backends(report)
    assert all(fact["ok"] or fact["fix"] for fact in report["facts"].values())


@pytest.mark.parametrize(
    ("version", "backends"), [("1.2.1", {"tensorrt", "llmapi"}), ("1.3.0rc3", {"llmapi"}), ("1.1.0", {"tensorrt"})]
)
def test_a_tensorrt_llm_release_decides_the_gpu_backends(tmp_path, monkeypatch, version, backends):
    with GpuMachine(tmp_path / "machine", version).active(), monkeypatch.context() as patch:
        cuda_torch(tmp_path, patch)
        report = doctor("--backend", "tensorrt", status=0 if "tensorrt" in backends else 1)
    assert serving_backends(report) == {"cpu", "torch", *backends}
    assert ("backend: llmapi" in report["facts"]["engines"]["fix"]) == (backends == {"llmapi"})


def test_a_bare_pytorch_cuda_image(tmp_path, monkeypatch):
    write_script(tmp_path / "bin/nvidia-smi", "echo '0, GPU-a, NVIDIA L4, 23034, 8.9'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    cuda_torch(tmp_path, monkeypatch)
    for module in ("pytriton", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "`backend: torch`, on the GPU, without a server" in doctor()["advice"]
    for module in ("tokenizers", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    output = cli("doctor", status=1).stdout
    assert "NVIDIA L4 (22 GiB, SM 89)" in output
    assert output.splitlines()[-1].startswith("Nothing here can do speculative decoding yet.")
    assert output.endswith('pip install ".[torch]"\n')
