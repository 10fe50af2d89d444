"""A checkpoint's config and weight files."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import RecipeError
from .sources import Source
from .tensors import StoredSize

SAFETENSORS, PICKLES = "model.safetensors", "pytorch_model.bin"


class CheckpointFiles:
    """The config and the weights, which language models and draft heads both have."""

    def __init__(self, source: Source, pickles: bool = False) -> None:
        """With `pickles`, the weights may be in pytorch_model.bin if there are no safetensors."""
        self.source = source
        self.name = source.name
        if "config.json" not in source.files:
            raise source.lacks("config.json", "Name a checkpoint in the Hugging Face layout.")
        stored = {name.removesuffix(".index.json") for name in source.files}
        self._weights = PICKLES if pickles and PICKLES in stored and SAFETENSORS not in stored else SAFETENSORS
        self.index_file = f"{self._weights}.index.json"

    @cached_property
    def weight_index(self) -> dict[str, Any]:
        """The index of a sharded checkpoint, or nothing."""
        return {} if self._weights in self.source.files else self.read_json(self.index_file)

    @cached_property
    def weight_files(self) -> list[str]:
        """The weight files that the model loads. A repository often holds the same weights in other layouts too."""
        if self._weights in self.source.files:
            return [self._weights]
        shards = sorted(set(self.weight_index.get("weight_map", {}).values()))
        if not shards:
            raise self.source.lacks(
                f"{self._weights} or {self.index_file}",
                f"Only the torch backend reads {PICKLES}. "
                "Load the model with transformers, and save_pretrained it to a folder.",
            )
        if missing := [shard for shard in shards if shard not in self.source.files]:
            more = f", with {len(missing) - 1} more shards" if missing[1:] else ""
            raise self.source.lacks(missing[0], f"It is listed in {self.index_file}{more}. Download it again.")
        return shards

    @cached_property
    def stored_size(self) -> StoredSize:
        """The size of the weights, as far as their headers or their index give it."""
        found = StoredSize()
        if self._weights == SAFETENSORS:
            with suppress(RecipeError):  # Missing weights are reported where they are needed.
                found = self.source.size(self.weight_files)
        listed = self.weight_index.get("metadata") or {}
        return StoredSize(found.elements or listed.get("total_parameters"), found.bytes or listed.get("total_size"))

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in the weights' headers, or nothing if the headers cannot be read, as in a pickle."""
        if self._weights == SAFETENSORS:
            with suppress(RecipeError):
                return self.source.shapes(self.weight_files)
        return {}

    def weight_digests(self) -> list[str]:
        return [self.source.digest(file) for file in self.weight_files]

    def fetch_weights(self) -> list[Path]:
        return [self.source.fetch(file) for file in self.weight_files]

    def read_json(self, file: str) -> dict[str, Any]:
        return self.source.read_json(file)
