"""The cpu backend's compiled kernels, which the build cache keeps."""

from importlib.metadata import version
from pathlib import Path

from specserve.cli.progress import waiting
from specserve.runtime.backends.cpu import compiler

from .cache import Cache, Entry


def cached_kernels(cache: Cache) -> Entry:
    def build(folder: Path) -> None:
        with waiting("Compiling the kernels"):
            compiler.write_kernels(folder)

    compiler.require_compiler()
    inputs = {"kind": "cpu kernels", **compiler.identity(), "compiler": version("ziglang")}
    return cache.get_or_build(compiler.host_target(), inputs, build)
