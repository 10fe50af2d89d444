"""`specserve doctor`, on this machine and on ones made of stand-ins."""

import json
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.server import Server
from support.commands import FREE_PORTS, SPECSERVE, build_repository, cli, write_recipe
from support.machines import write_libcuda


@pytest.fixture(autouse=True)
def _without_vllm(monkeypatch):
    monkeypatch.setenv("SPECSERVE_VLLM_PYTHON", sys.executable)


def doctor(*options, status=0):
    return json.loads(cli("doctor", "--json", *options, status=status).stdout)


def diagnosis(machine, *options, status=0):
    """The report on a machine whose torch sees a GPU. Only the probe, which is a child, gets that torch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(cuda_torch(machine.folder / "torch")), prepend=":")
        return doctor(*options, status=status)


def serving_backends(report):
    return {name for name, backend in report["backends"].items() if backend["serves"]}


def cuda_torch(folder):
    folder.mkdir(exist_ok=True)
    (folder / "torch.py").write_text(
        "from types import SimpleNamespace as N\n__version__ = '2.6.0+cu124'\n"
        "version, cuda = N(cuda='12.4'), N(is_available=lambda: True, device_count=lambda: 1)"
    )
    return folder


def test_this_machine():
    report = doctor("--backend", "cpu")
    assert {"cpu", "torch"} <= serving_backends(report)
    facts = report["facts"]
    needed = ("[build]", "[cpu]", "[torch]", "torch", "protobuf", "Triton", "libpython", "numpy")
    assert [name for name in needed if not facts[name]["ok"]] == []
    for package in ("torch", "protobuf", "numpy"):
        assert Version(facts[package]["found"]).release == Version(metadata.version(package)).release
    assert facts["CUDA"]["ok"] == torch.cuda.is_available()
    assert facts["mpirun"]["ok"] == bool(shutil.which("mpirun"))
    if not find_spec("tensorrt_llm"):
        assert (facts["engines"]["ok"], serving_backends(report)) == (False, {"cpu", "torch"})
        assert "nvcr.io/nvidia/tritonserver:" in facts["engines"]["fix"]


@pytest.mark.parametrize(
    ("version", "backends"), [("1.2.1", {"tensorrt", "llmapi"}), ("1.3.0rc3", {"llmapi"}), ("1.1.0", {"tensorrt"})]
)
def test_a_tensorrt_llm_release_decides_the_gpu_backends(machine, version, backends):
    machine.fit(version)
    report = diagnosis(machine, "--backend", "tensorrt", status=0 if "tensorrt" in backends else 1)
    assert serving_backends(report) == {"cpu", "torch", *backends}
    assert ("backend: llmapi" in report["facts"]["engines"]["fix"]) == (backends == {"llmapi"})


def test_a_bare_pytorch_cuda_image(machine, monkeypatch):
    machine.fit(None, ["NVIDIA L4, 23034, 8.9"])
    (machine.folder / "bin/tritonserver").unlink()
    cuda_torch(machine.folder / "site")
    for module in ("pytriton", "ml_dtypes"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "`backend: torch`, on the GPU, without a server" in doctor()["advice"]
    for module in ("tokenizers", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    output = cli("doctor", status=1).stdout
    assert "NVIDIA L4 (22 GiB, SM 89)" in output
    assert output.splitlines()[-1].startswith("Nothing here can do speculative decoding yet.")
    assert output.endswith('pip install ".[torch]"\n')


def test_a_driver_that_does_not_answer_is_quoted(machine):
    machine.fit(gpus=[])
    assert diagnosis(machine)["facts"]["GPUs"]["found"] == "none visible (NVML: Driver Not Loaded)"


@pytest.fixture
def repositories(machine, tmp_path, tiny_target):
    return {name: build_repository(tmp_path / name, tiny_target, backend=name) for name in ("tensorrt", "llmapi")}


def refusal(repository):
    """What the launch checks say. A server that passes them is made here, but not started."""
    try:
        Server(repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0))
    except LaunchError as error:
        return str(error)
    return None


def failed_build(folder, target):
    recipe = write_recipe(folder, target, backend="tensorrt")
    return cli("build", recipe, "--out", folder / "refused", status=1).stderr


def test_an_old_openai_stops_only_llmapi(machine, repositories):
    machine.declare("openai", "1.108.0")
    report = diagnosis(machine)
    assert report["backends"]["llmapi"]["missing"] == ["openai"]
    assert "tensorrt" in serving_backends(report)
    fact = report["facts"]["openai"]
    assert "pip install 'openai>=1.108.1,<3'" in fact["fix"]
    assert f"{fact['found']} {fact['fix']}" in cli("serve", repositories["llmapi"], *FREE_PORTS, status=1).stderr
    assert refusal(repositories["tensorrt"]) is None
    machine.declare("openai", "1.108.1")
    assert refusal(repositories["llmapi"]) is None


def test_a_pyarrow_that_refuses_numpy_stops_whatever_imports_tensorrt_llm(machine, repositories, tmp_path, tiny_target):
    module = machine.folder / "site/pyarrow.py"
    module.write_text("raise ImportError('pyarrow requires NumPy 2.0 or newer, found 1.26.4')")
    machine.declare("pyarrow", "26.0.0")
    report = diagnosis(machine)
    assert report["facts"]["pyarrow"]["fix"] == "Run: pip install 'pyarrow<26'"
    assert serving_backends(report) == {"cpu", "torch"}
    for said in (refusal(repositories["llmapi"]), failed_build(tmp_path, tiny_target)):
        assert "pyarrow 26.0.0 refuses numpy 1." in said
    assert refusal(repositories["tensorrt"]) is None
    module.write_text("")
    machine.declare("pyarrow", "25.0.1")
    assert refusal(repositories["llmapi"]) is None


def test_an_old_driver_is_refused_only_without_forward_compatibility(
    machine, repositories, tmp_path, tiny_target, monkeypatch
):
    compat = tmp_path / "compat"
    old, minor, newer = tmp_path / "570", tmp_path / "580", compat / "lib.real"
    for folder, version in ((old, 12080), (minor, 13000), (newer, 13010)):
        write_libcuda(folder, version)
    machine.fit(driver="570.124.06")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{compat}/lib:{old}")
    assert refusal(repositories["tensorrt"]) is None  # outside NVIDIA's image, nothing says which CUDA is needed
    monkeypatch.setenv("_CUDA_COMPAT_PATH", str(compat))
    monkeypatch.setenv("CUDA_VERSION", "13.1.0.036")
    monkeypatch.delenv("_CUDA_COMPAT_STATUS", raising=False)

    report = diagnosis(machine)
    assert serving_backends(report) == {"cpu", "torch"}
    fact = report["facts"]["driver"]
    assert "needs CUDA 13, but driver 570.124.06 supports only 12.8" in fact["found"]
    assert "Put /opt/nvidia/nvidia_entrypoint.sh before the command" in fact["fix"]
    for said in (*map(refusal, repositories.values()), failed_build(tmp_path, tiny_target)):
        assert f"{fact['found']} {fact['fix']}" in said

    for status, advice in (("CUDA Driver UNAVAILABLE", "Upgrade the driver"), ("CUDA Driver OK", "lib.real first")):
        monkeypatch.setenv("_CUDA_COMPAT_STATUS", status)
        assert advice in refusal(repositories["tensorrt"])
    monkeypatch.delenv("_CUDA_COMPAT_STATUS")
    for path in (f"{newer}:{old}", str(minor)):  # a minor release behind is within CUDA's own compatibility
        monkeypatch.setenv("LD_LIBRARY_PATH", path)
        assert refusal(repositories["tensorrt"]) is None
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{compat}/lib:{old}")
    (compat / "lib").symlink_to(newer)
    assert refusal(repositories["tensorrt"]) is None


@pytest.mark.parametrize("program", ["tritonserver", "mpirun"])
def test_doctor_and_serve_agree_about_a_missing_program(machine, repositories, monkeypatch, program):
    (machine.folder / "bin" / program).unlink()
    monkeypatch.setenv("PATH", str(machine.folder / "bin"))
    report = diagnosis(machine)
    fact = report["facts"][program]
    for name, repository in repositories.items():
        assert program in report["backends"][name]["missing"]
        assert f"{fact['found']} {fact['fix']}" in refusal(repository)


def test_a_protobuf_that_is_too_new_is_named_but_stops_nothing(machine):
    machine.declare("protobuf", "7.35.0")
    report = diagnosis(machine, "--backend", "tensorrt")
    assert "loads with protobuf 7.35.0, but supports only" in report["facts"]["protobuf"]["found"]
    assert "pip install --upgrade 'protobuf<7" in report["facts"]["protobuf"]["fix"]


def test_a_protobuf_that_tritonclient_cannot_load_is_named_by_doctor_and_serve(machine, tiny_repository):
    # The real protobuf then makes its real complaint about code that a later release generated.
    (machine.folder / "site/sitecustomize.py").write_text(
        "from google.protobuf import runtime_version as v; v.MAJOR, v.MINOR, v.PATCH = 5, 29, 5"
    )
    machine.declare("protobuf", "5.29.5")
    cuda_torch(machine.folder / "site")
    examined, served = (
        subprocess.run([*SPECSERVE, *command], capture_output=True, text=True, timeout=120)
        for command in (["doctor", "--json"], ["serve", tiny_repository, *FREE_PORTS])
    )
    report = json.loads(examined.stdout)
    assert (examined.returncode, serving_backends(report)) == (1, set())
    for said in (report["advice"], served.stderr):
        assert "does not load with protobuf 5.29.5" in said
        assert "pip install --upgrade 'protobuf<7" in said


@pytest.mark.parametrize("cores", [7, 8])
def test_too_few_cores_for_engines_are_named_but_stop_nothing(machine, monkeypatch, cores):
    monkeypatch.setattr("specserve.machine.checks.cpu_count", lambda: cores)
    report = diagnosis(machine, "--backend", "tensorrt")
    assert report["facts"]["cores"]["ok"] == (cores == 8)
