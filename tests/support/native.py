"""A `tensorrt` server on the native stand-in engines, as this checkout or an earlier release builds and serves it."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from compatibility.release import environment_of, unpack
from support.checkpoints import write_checkpoint
from support.commands import SPECSERVE, build_repository, serving
from support.machines import GpuMachine


def as_released(repository, version):
    """The repository that a release writes around the same engines, and the environment in which its code runs."""
    folder = repository.parent
    source = unpack(folder / version, version) / "source"
    environment = environment_of(source, os.environ["PYTHONPATH"])
    engines = [f"--{role}-engine={repository}/tiny_{role}/1" for role in ("target", "draft")]
    command = [*SPECSERVE, "repo", folder / "recipe.yaml", *engines, "--out", folder / "released"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return folder / "released", environment


def native_repository(folder, release=None, vocab_size=1024, batch_size=8, queue=128, **variables):
    """The repository, and the environment that serves it. `variables` are added to that."""
    with GpuMachine(folder / "machine", native=True).active():
        model = write_checkpoint(folder / "model", vocab_size=vocab_size)
        limits = {"max_batch_size": batch_size, "max_queue": queue, "max_seq_len": 8192}
        repository, environment = build_repository(folder, model, model, backend="tensorrt", limits=limits), os.environ
        if release:
            repository, environment = as_released(repository, release)
        return repository, {**environment, **{name: str(value) for name, value in variables.items()}}


@contextmanager
def native_server(folder, *flags, **settings):
    repository, environment = native_repository(folder, **settings)
    with serving(repository, *flags, env=environment) as server:
        yield server


def cpu_clock(pid):
    """The kernel's clock for a process counts nanoseconds, whereas /proc counts hundredths of a second."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return clock.value
