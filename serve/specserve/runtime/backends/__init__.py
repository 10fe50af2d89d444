"""The registry of backends. Importing it loads each backend's record, but none of its libraries."""

import importlib

from ..api.manifest import RepositoryError
from .record import Backend

_NAMES = ("tensorrt", "llmapi", "vllm", "torch", "cpu")

BACKENDS: dict[str, Backend] = {name: importlib.import_module(f".{name}", __name__).BACKEND for name in _NAMES}


def backend_named(name: str) -> Backend:
    """Look up a name from a manifest, which a later release may have written."""
    if name not in BACKENDS:
        raise RepositoryError(f"The repository is for the {name} backend, which this release lacks. Upgrade specserve.")
    return BACKENDS[name]


def backends_for(method: str) -> list[str]:
    """The names of the backends that draft by this method."""
    return [name for name, backend in BACKENDS.items() if method in backend.draft_methods]


def default_backend(gpu: bool = False, engines: bool = True) -> str:
    """The backend for a user who names none. `engines` is false if TensorRT-LLM is too new to build engines."""
    return ("tensorrt" if engines else "llmapi") if gpu else "cpu"
