"""One process of Atheris. `run.py` gives it a target, the kernels to load, and libFuzzer's arguments."""

import sys
from importlib import import_module
from pathlib import Path

import atheris

if __name__ == "__main__":
    program, name, kernels, *arguments = sys.argv
    with atheris.instrument_imports(include=["specserve"]):
        target = import_module(f"fuzz.{name}")
        if kernels:
            from specserve.runtime.backends.cpu import library

            library._loaded.append(library.Library(Path(kernels)))
        target.check(b"")  # What a target imports as it sets itself up must report its coverage too.
    atheris.Setup([program, *arguments], target.check)
    atheris.Fuzz()
