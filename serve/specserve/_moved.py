"""Keeps the import paths of release 0.1 working for modules that have since moved. No code of ours uses them."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType


class _OldPaths:
    """An import hook. An old module gets the names of the modules that now hold its contents."""

    def __init__(self, package: str, moved: Mapping[str, str], renamed: Mapping[str, str]) -> None:
        self._homes = {f"{package}.{old}": [f"{package}.{new}" for new in news.split()] for old, news in moved.items()}
        self._renamed = renamed

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._homes:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{name}.") for other in self._homes))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in map(importlib.import_module, self._homes[module.__name__]):
            names |= {name: value for name, value in vars(home).items() if name == "__all__" or name[:2] != "__"}
        names |= {old: names[new] for old, new in self._renamed.items() if new in names}

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module({self._homes[name][0]!r}, run_name='__main__')", name, "exec")


def keep_old_paths(package: str, moved: Mapping[str, str], renamed: Mapping[str, str]) -> None:
    """`moved` maps an old module to its new ones, with spaces between. `renamed` maps old names in them to new."""
    sys.meta_path.insert(0, _OldPaths(package, moved, renamed))


def moved_into(old_folder: str, new_folder: str, modules: str) -> dict[str, str]:
    return {f"{old_folder}.{name}".strip("."): f"{new_folder}.{name}" for name in modules.split()}


keep_old_paths(
    "specserve.runtime",
    moved={
        **moved_into("", "api", "errors manifest options results wire"),
        **moved_into("", "speculation", "acceptance cost lookup"),
        **moved_into("", "triton", "admission metrics responses service"),
        **moved_into("", "backends", "llmapi tensorrt torch"),
        **moved_into("llmapi", "backends.llmapi", "arguments source"),
        **moved_into("tensorrt", "backends.tensorrt", "bls requests"),
        **moved_into("torch", "backends.torch", "cache linear"),
        **moved_into("local", "engine", "lazy_array threads"),
        "assemble": "backends.loading",
        "interfaces": "api.tokens",
        "local": "engine",
        "local.model": "engine.runner engine.host_runner",
        "local.onnx_model": "backends.cpu.runner",
        "local.slots": "engine.kv_cache",
        "sampling": "engine.sampling",
        "torch.loading": "backends.torch.checkpoint",
        "torch.model": "backends.torch.runner",
    },
    renamed={
        "Model": "HostRunner",
        "OnnxModel": "CpuRunner",
        "TorchModel": "TorchRunner",
        "load_model": "load_runner",
    },
)
# `import specserve` used to import these too, so a program may use them as attributes without importing them.
importlib.import_module("specserve.runtime.errors")
importlib.import_module("specserve.runtime.results")
