"""The stand-in for TensorRT-LLM, imported into this process as one release or another."""

import importlib
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from specserve.runtime.api.manifest import Manifest
from support.commands import build_repository
from support.llmapi_heads import write_target
from support.machines import STANDINS

OURS = "specserve.runtime.backends.llmapi"
IMPORTERS = [f"{OURS}.{name}" for name in ("loading", "arguments", "speculation")]


def forget_the_release():
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm" or name in IMPORTERS]:
        del sys.modules[name]


@pytest.fixture
def standin(machine):
    """A function that imports a module as a machine with this release would."""

    def importing(version, module="tensorrt_llm.llmapi"):
        machine.fit(version)
        forget_the_release()
        return importlib.import_module(module)

    # The usual monkeypatch outlives the machine, and would put the machine's packages back on the path.
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STANDINS / "site")
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        yield importing
    forget_the_release()


@pytest.fixture
def load(machine, standin, tmp_path):
    """A function that builds a repository and loads it. It returns the source, and what upstream was given.

    `target` is a checkpoint's folder, or changes to the usual config.
    """

    def loading(version, draft=None, target=None, built_on=None, change=lambda manifest: manifest, **keys):
        machine.fit(built_on or version)
        model = target if isinstance(target, Path) else write_target(tmp_path / "target", **target or {})
        root = build_repository(tmp_path, model, draft, backend="llmapi", **keys)
        source = standin(version, f"{OURS}.loading").LlmApiSource(root, change(Manifest.read(root)))
        return stack.enter_context(closing(source)), machine.calls("llm")[-1]

    with ExitStack() as stack:
        yield loading
