"""Loads a repository of the llmapi backend."""

from ..record import Serving
from .source import LlmApiSource


def load_source(serving: Serving) -> LlmApiSource:
    return LlmApiSource(serving.root, serving.manifest)
