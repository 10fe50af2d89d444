"""Placeholders for the libraries that vLLM's multimodal models import, and that the text of those models never calls.

torchvision's wheel does not load beside a CPU build of PyTorch, and the others are large. A library that is installed
is left alone.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

LIBRARIES = ("torchvision", "torchaudio", "cv2", "timm", "tiktoken", "mistral_common")


def install():
    from transformers.utils import import_utils

    missing = [name for name in LIBRARIES if name not in sys.modules and not importlib.util.find_spec(name)]
    for name in missing:
        getattr(import_utils, f"is_{name}_available")()  # transformers remembers this answer, and does without them.
    sys.meta_path.append(_Finder(missing))
    if "torchvision" in missing:  # vLLM asks whether this class transcribes speech, and transformers' own dummy raises.
        sys.modules["transformers"].PixtralProcessor = object


class _Absent(type):
    """A name in such a library. It may be a base class, an annotation or a default, but nothing can be made of it."""

    def __getattr__(cls, name):
        return _member(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"The test plugin has only a placeholder for {cls.__name__}.")


def _member(owner, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Finder:
    def __init__(self, libraries):
        self._libraries = libraries

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self._libraries else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: _member(module.__name__, name)
