"""Hugging Face checkpoints, from the hub or from a folder. Weights are fetched only when asked for."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from specserve.runtime.api.files import parse_json

from ...errors import RecipeError
from ...recipe import ModelSpec
from ...store.cache import Cache
from ..config import normalize_config, with_defaults
from .quantization import MODELOPT_FILE, stored_quantization
from .sources import FolderSource, HubSource, Source
from .tensors import StoredSize
from .tokenizer import TokenizerFiles, fetch_tokenizer

_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"


class CheckpointFiles:
    """The config and the weights, which language models and draft heads both have."""

    def __init__(self, source: Source, pickles: bool = False) -> None:
        """With `pickles`, the weights may be in pytorch_model.bin if there are no safetensors."""
        self.source = source
        self.name = source.name
        if "config.json" not in source.files:
            kind = "It is a LoRA adapter; merge it first" if "adapter_config.json" in source.files else ""
            raise source.lacks("config.json", f"{kind or 'Name a checkpoint in the Hugging Face layout'}.")
        stored = {name.removesuffix(".index.json") for name in source.files}
        self._weights = _PICKLES if pickles and _PICKLES in stored and _SAFETENSORS not in stored else _SAFETENSORS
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
                f"Only the torch backend reads {_PICKLES}. "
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
        if self._weights == _SAFETENSORS:
            with suppress(RecipeError):  # Missing weights are reported where they are needed.
                found = self.source.size(self.weight_files)
        listed = self.weight_index.get("metadata") or {}
        return StoredSize(found.elements or listed.get("total_parameters"), found.bytes or listed.get("total_size"))

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in the weights' headers, or nothing if the headers cannot be read, as in a pickle."""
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


class Checkpoint(CheckpointFiles):
    """A language model's checkpoint, which also has a tokenizer and end tokens."""

    def __init__(self, source: Source, cache: Cache, trust_remote_code: bool, pickles: bool = False) -> None:
        super().__init__(source, pickles)
        self.config = normalize_config(self.read_json("config.json"), self.name)
        # A nested config holds only what differs from its defaults.
        self.text_config: dict[str, Any] = self.config | with_defaults(self.config.get("text_config") or {})
        self.quantization = stored_quantization(self.text_config, self.read_json(MODELOPT_FILE))
        self.tokenizer: TokenizerFiles = fetch_tokenizer(source, cache, trust_remote_code)

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type")])[0])

    @property
    def dtype(self) -> str | None:
        """The type of the weights that are not quantized, if the config gives it."""
        sections = (self.config, self.text_config)
        return next((part[key] for part in sections for key in ("dtype", "torch_dtype") if part.get(key)), None)

    @property
    def vocab_size(self) -> int:
        return int(self.text_config.get("vocab_size") or max(self.tokenizer.tokens) + 1)

    @property
    def context_length(self) -> int | None:
        return self.setting("max_position_embeddings", "n_positions", "max_seq_len")

    def setting(self, *names: str) -> int | None:
        """The first positive integer among these config keys, since architectures name the same size differently."""
        return next(
            (value for name in names if isinstance(value := self.text_config.get(name), int) and value > 0), None
        )

    @cached_property
    def end_ids(self) -> list[int]:
        """Every token that any of the checkpoint's files says ends an answer."""
        found = {self.tokenizer.eos_id}
        for settings in (self.config, self.text_config, self.read_json("generation_config.json")):
            ids = settings.get("eos_token_id")
            found.update(ids if isinstance(ids, list) else [ids])
        return sorted(token for token in found if isinstance(token, int) and 0 <= token < self.vocab_size)


def open_source(spec: ModelSpec, cache: Cache) -> Source:
    return FolderSource(Path(spec.model), cache) if spec.is_local else HubSource(spec.model, spec.revision, cache)
