"""One language model of a recipe, with its checkpoint opened and its defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from specserve.runtime.api.manifest import EngineEntry, Role

from ..recipe import ModelSpec
from .architecture import Architecture, read_architecture
from .checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelPlan:
    role: Role
    spec: ModelSpec
    checkpoint: Checkpoint
    quantization: str
    max_seq_len: int
    built_limits: Mapping[str, int] = field(default_factory=dict)  # the limits of an engine that is already built

    @property
    def label(self) -> str:
        return f"{self.role} {self.checkpoint.name}"

    @property
    def fp8_kv_cache(self) -> bool:
        """Whether the KV cache is FP8 on TensorRT-LLM, because the recipe asks or the checkpoint was calibrated so."""
        stored = self.checkpoint.quantization
        return self.spec.kv_cache_quantization == "fp8" or bool(stored and stored.kv_cache == "FP8")

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.checkpoint.config, self.checkpoint.name)

    def manifest_entry(self, path: str) -> EngineEntry:
        return EngineEntry(
            model=self.spec.short_name,
            revision=self.checkpoint.source.commit,
            path=path,
            quantization=self.quantization,
            vocab_size=self.checkpoint.vocab_size,
            max_seq_len=self.max_seq_len,
        )
