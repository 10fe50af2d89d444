"""Gives the real vLLM the very arguments that the runtime would, for many repositories in one process."""

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.vllm.arguments import engine_arguments

from .vllm import TESTS, run_in_vllm


def case(repository, batches=(), count=0):
    """Without `batches` of prompts, vLLM only validates the arguments."""
    return {"arguments": engine_arguments(repository, Manifest.read(repository)), "batches": batches, "count": count}


def run_cases(cases):
    return run_in_vllm(TESTS / "vllm/engines.py", cases)
