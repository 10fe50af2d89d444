"""OpenAI's Triton compiles the kernels for real, for GPUs that are not here."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[4]
# The most that one block may have, from the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}


def python(*arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "tests")} | variables
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_every_kernel_compiles_for_each_gpu_within_its_shared_memory():
    found = list(map(json.loads, python("-m", "support.compile_kernels", *SHARED_KIB).splitlines()))
    sources = [path.read_text() for path in (ROOT / "serve/specserve/runtime/backends/torch").rglob("*.py")]
    kernels = [text for source in sources for text in source.split("@triton.jit")[1:] if ") -> None:" in text]
    names = {text.partition("def ")[2].partition("(")[0] for text in kernels}
    for sm, limit in SHARED_KIB.items():
        own = [each for each in found if each["sm"] == sm]
        assert {each["kernel"] for each in own} == names
        assert all(each["bytes"] for each in own)
        assert 32 * 1024 < max(each["shared"] for each in own) <= limit * 1024


def test_tritons_launcher_builds_on_a_machine_without_a_c_compiler(tmp_path):
    """This is so in PyTorch's older runtime images. The driver's library is an empty one, so nothing is run."""
    (tmp_path / "empty.c").touch()
    link = [
        "-m",
        "ziglang",
        "cc",
        "-nostdlib",
        "-rtlib=none",
        "-O2",
        "-shared",
        "-Wl,-soname,libcuda.so.1",
        tmp_path / "empty.c",
    ]
    python(*link, "-o", tmp_path / "libcuda.so.1")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sh").symlink_to(shutil.which("sh"))
    script = f"""
from triton.backends.nvidia import driver
from triton.runtime.build import _build
from specserve.runtime.backends.torch.fallback import provide_c_compiler
provide_c_compiler()
source, folder = driver.dirname + "/driver.c", {str(tmp_path)!r}
print(_build("cuda_utils", source, folder, driver.library_dirs(), driver.include_dirs, driver.libraries, []))
"""
    built = python("-c", script, PATH=str(tmp_path / "bin"), CC="", TRITON_LIBCUDA_PATH=str(tmp_path))
    assert b"PyInit_cuda_utils" in Path(built.strip()).read_bytes()
