"""A machine with GPUs and TensorRT-LLM, made of the stand-ins. Triton is real."""

import functools
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from specserve.launch.security import compilers
from specserve.launch.triton import embedded_triton
from specserve.runtime.backends.cpu.compiler import FOLDER, write_kernels

STANDINS = Path(__file__).parents[1] / "standins"
H100, A10 = "NVIDIA H100 80GB HBM3, 81559, 9.0", "NVIDIA A10, 23028, 8.6"
GB10 = "NVIDIA GB10, [N/A], 12.1"


def sliced(card, *profiles):
    """A card in MIG mode. A profile is like "3g.40gb"; None is a place that holds no slice of ours."""
    return {"card": card, "profiles": profiles}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_libcuda(folder, version):
    """A driver's CUDA library, which can say only its version: 12080 is 12.8."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder.mkdir(parents=True)
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def install_triton(folder, *flags):
    """Put a `tritonserver` in folder/bin, as a system would have it."""
    triton = embedded_triton(folder)
    command = ["env", *(f"{name}={value}" for name, value in triton.environment.items()), *triton.command, *flags]
    write_script(folder / "bin" / "tritonserver", f'exec {shlex.join(command)} "$@"')


def machine_for(backend, folder):
    return GpuMachine(folder / "machine").active() if backend in ("tensorrt", "llmapi") else nullcontext()


@functools.cache
def _kernels():
    folder = tempfile.TemporaryDirectory()
    write_kernels(Path(folder.name))
    return folder


def _compile_native_engine(folder):
    folder.mkdir()
    source, library = STANDINS / "native_engine.c", folder / "libtriton_tensorrtllm.so"
    subprocess.run([*compilers()[0], "-shared", "-fPIC", "-O2", "-pthread", source, "-o", library], check=True)


class GpuMachine:
    def __init__(self, folder, version="1.2.1", gpus=(H100, H100), driver="590.44.01", native=False):
        """With `native`, the engines are compiled code with the real ones' threads and speed, and run no model."""
        self.folder, self.control = folder, folder / "control"
        self.control.mkdir(parents=True)
        self._lines_read = Counter()
        shutil.copytree(_kernels().name, self.control / FOLDER)  # beside the engines that the stand-ins unpack
        self.fit(version, gpus, driver)
        write_script(folder / "bin/trtllm-build", f'exec {sys.executable} {STANDINS / "trtllm_build.py"} "$@"')
        write_script(folder / "bin/mpirun", f'exec {sys.executable} {STANDINS / "mpirun.py"} "$@"')
        install_triton(folder)
        if native:
            _compile_native_engine(folder / "backends/tensorrtllm")
        else:
            shutil.copytree(STANDINS / "tensorrtllm", folder / "backends/tensorrtllm")
        self.variables = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": f"{folder / 'site'}:{STANDINS / 'site'}:{STANDINS / 'nvml'}",
            "STANDIN_SOURCE": str(STANDINS),
            "STANDIN_CONTROL": str(self.control),
        }

    def fit(self, version="1.2.1", gpus=(H100, H100), driver="590.44.01"):
        """Change the release of TensorRT-LLM, the GPUs, or the driver."""
        (self.control / "nvml.json").write_text(json.dumps({"driver": driver, "gpus": gpus}))
        self.declare("tensorrt_llm", version)

    def declare(self, package, version):
        """Say that this version of a package is installed, in front of any that really is."""
        record = self.folder / f"site/{package}.dist-info"
        shutil.rmtree(record, ignore_errors=True)
        if version:
            record.mkdir(parents=True)
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
        importlib.invalidate_caches()

    @contextmanager
    def active(self):
        """This process and its children are on the machine."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            patch.syspath_prepend(self.folder / "site")
            spec = importlib.util.spec_from_file_location("pynvml", STANDINS / "nvml/pynvml.py")
            patch.setitem(sys.modules, "pynvml", importlib.util.module_from_spec(spec))
            spec.loader.exec_module(sys.modules["pynvml"])
            yield self

    @contextmanager
    def fault(self, name, kind):
        (self.control / f"{name}.fault").write_text(kind)
        try:
            yield
        finally:
            (self.control / f"{name}.fault").unlink()

    def calls(self, name):
        """What a stand-in has been asked since the last time: convert, build, target, draft, stop, error or llm."""
        path = self.control / f"{name}.log"
        # The stand-in may be writing, so the file is left alone and an unfinished line waits for the next time.
        lines = path.read_text().split("\n")[self._lines_read[name] : -1] if path.exists() else []
        self._lines_read[name] += len(lines)
        return [json.loads(line) for line in lines]
