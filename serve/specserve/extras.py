"""Tells a user which extra to install, before a command trips over a missing import."""

from importlib.util import find_spec

from .runtime.api.errors import SpecserveError
from .runtime.backends import BACKENDS

_BUILD = ("tokenizers", "jinja2", "jsonschema", "huggingface_hub", "safetensors", "filelock", "platformdirs")
_MODULES = {
    "build": _BUILD,
    **{name: (*_BUILD, *backend.modules) for name, backend in BACKENDS.items() if backend.modules},
    "openai": ("starlette", "uvicorn", "cryptography"),
    "tls": ("cryptography",),
    "remote": ("obstore", "boto3", "filelock", "platformdirs"),
    "plot": ("matplotlib",),
}


def missing_modules(extra: str) -> list[str]:
    return [module for module in _MODULES[extra] if find_spec(module) is None]


def install_command(extra: str) -> str:
    return f'In a clone of specserve, run: pip install ".[{extra}]"'


def require_extra(extra: str, purpose: str, suggest: str = "") -> None:
    """`suggest` is a larger extra that the user will need next anyway."""
    if missing := missing_modules(extra):
        raise SpecserveError(
            f"{purpose} needs the [{extra}] extra, but this environment lacks {', '.join(missing)}. "
            f"{install_command(suggest or extra)}"
        )
