"""Tells a user which extra to install, before a command trips over a missing import."""

from importlib.util import find_spec

from .runtime.errors import SpecserveError

_BUILD = ("tokenizers", "jinja2", "huggingface_hub", "safetensors", "filelock", "platformdirs")
_MODULES = {"build": _BUILD, "cpu": (*_BUILD, "onnxruntime", "onnx", "ml_dtypes"), "plot": ("matplotlib",)}


def require_extra(extra: str, purpose: str, suggest: str = "") -> None:
    """`suggest` is a larger extra that the user will need next anyway."""
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise SpecserveError(
            f"{purpose} needs the [{extra}] extra, but this environment lacks {', '.join(missing)}. "
            f'In a clone of specserve, run: pip install ".[{suggest or extra}]"'
        )
