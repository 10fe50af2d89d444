"""Hugging Face checkpoints, from the hub or from a folder. Weights are fetched only when asked for."""

from functools import cached_property
from typing import Any

from ...store.cache import Cache
from ..config import normalize_config, with_defaults
from .files import CheckpointFiles
from .opening import open_source
from .quantization import MODELOPT_FILE, stored_quantization
from .sources import Source
from .tokenizer import TokenizerFiles, fetch_tokenizer

__all__ = ["Checkpoint", "CheckpointFiles", "open_source"]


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
