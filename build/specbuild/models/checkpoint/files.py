"""The files that every checkpoint has, whether it is a language model or a draft head: a config and weights."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from specserve.runtime.api.json_files import parse_json

from ...errors import RecipeError
from .sources import Source
from .tensors import StoredSize

_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"


class CheckpointFiles:
    def __init__(self, source: Source, pickles: bool = False) -> None:
        """With `pickles`, weights may be in PyTorch's older format."""
        self.source = source
        self.name = source.name
        if "config.json" not in source.files:
            kind = "It is a LoRA adapter; merge it first" if "adapter_config.json" in source.files else ""
            raise source.lacks("config.json", f"{kind or 'Name a checkpoint in the Hugging Face layout'}.")
        only_pickles = not source.files & {_SAFETENSORS, f"{_SAFETENSORS}.index.json"} and source.files & {
            _PICKLES,
            f"{_PICKLES}.index.json",
        }
        self._weights = _PICKLES if pickles and only_pickles else _SAFETENSORS
        self.index_file = f"{self._weights}.index.json"

    @cached_property
    def weight_index(self) -> dict[str, Any]:
        """The index of a sharded checkpoint, or nothing."""
        return {} if self._weights in self.source.files else self.read_json(self.index_file)

    @cached_property
    def weight_files(self) -> list[str]:
        """Only those that the model loads: repositories often hold the same weights in other layouts."""
        if self._weights in self.source.files:
            return [self._weights]
        shards = sorted(set(self.weight_index.get("weight_map", {}).values()))
        if not shards:
            raise self.source.lacks(
                f"{self._weights} or {self.index_file}",
                f"Only the torch backend reads {_PICKLES}. "
                "Load the model with transformers, and save_pretrained it to a folder.",
            )
        if missing := [shard for shard in shards if shard not in self.source.files]:
            more = f", with {len(missing) - 1} more shards" if missing[1:] else ""
            raise self.source.lacks(missing[0], f"It is listed in {self.index_file}{more}. Download it again.")
        return shards

    @cached_property
    def stored_size(self) -> StoredSize:
        """From the metadata of the weights, as far as there is any."""
        found = StoredSize()
        if self._weights == _SAFETENSORS:
            with suppress(RecipeError):  # missing weights are reported where they are needed
                found = self.source.size(self.weight_files)
        listed = self.weight_index.get("metadata") or {}
        return StoredSize(found.elements or listed.get("total_parameters"), found.bytes or listed.get("total_size"))

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """From the headers of the weights. It is empty where those cannot be read, as in a pickle."""
        if self._weights == _SAFETENSORS:
            with suppress(RecipeError):
                return self.source.shapes(self.weight_files)
        return {}

    def weight_digests(self) -> list[str]:
        return [self.source.digest(file) for file in self.weight_files]

    def fetch_weights(self) -> list[Path]:
        return [self.source.fetch(file) for file in self.weight_files]

    def read_json(self, file: str) -> dict[str, Any]:
        """A JSON file of the checkpoint, or nothing if it has none."""
        if file not in self.source.files:
            return {}
        try:
            return dict(parse_json(self.source.fetch(file).read_bytes()))
        except (ValueError, TypeError) as error:
            raise RecipeError(f"{file} of {self.name} is not a JSON object: {error}. Mend or replace it.") from error
