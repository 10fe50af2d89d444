"""A plugin with which vLLM's CUDA wheel runs on a CPU. vLLM finds it when tests/vllm_plugin is on PYTHONPATH.

vLLM's CPU worker runs the GPU's model runner, whose Triton-language kernels have an interpreter. So its scheduler,
drafters, sampler and rejection sampler are the real ones. Each module here supplies, in its `install`, compiled
operations that only vLLM's CPU build has.
"""

import importlib
import pkgutil


def install():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").install()
