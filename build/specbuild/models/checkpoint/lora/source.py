"""An adapter and its base, seen as one checkpoint. The weights are merged when the first of them is fetched."""

import math
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from specserve.cli.progress import track
from specserve.runtime.api.heads import EMBEDDINGS
from specserve.runtime.text.tokenizer_files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE

from ....errors import RecipeError
from ....store.cache import Cache, write_json
from ....store.output import link_or_copy
from ...config import normalize_config
from ..files import PICKLES, SAFETENSORS, CheckpointFiles
from ..quantization import MODELOPT_FILE, stored_quantization
from ..sources import ADAPTER_WEIGHTS, Source
from ..streaming import TensorFile
from ..tensors import StoredSize
from ..tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from .adapter import Adapter
from .changes import is_tied, plan_changes, saved_vocab_size, unties
from .merge import Merger
from .names import StoredNames

MERGE_FORMAT = 1  # Raise it when the same inputs would give other weights.

_TEMPLATES = {TEMPLATE_FILE, TOOL_TEMPLATE_FILE, "chat_template.json"}
_GENERATION = "generation_config.json"


class MergedSource(Source):
    def __init__(self, adapter: Adapter, base: Source, cache: Cache, trust_remote_code: bool) -> None:
        self.adapter, self.base, self._cache = adapter, base, cache
        self.name, self.commit, self.cached_copies = adapter.name, adapter.source.commit, base.cached_copies + 1
        self._stored = CheckpointFiles(base)
        self._config = normalize_config(base.read_json("config.json"), base.name)
        self._refuse_base()
        # A mirror may serve no headers. The adapter is then matched with its base only once that has been fetched.
        self._shapes = base.shapes(self._stored.weight_files) if self._has_weights else {}
        self._changes = plan_changes(adapter, self._shapes, self._config) if self._shapes else {}
        self._names = StoredNames(self._shapes or self._stored.weight_index.get("weight_map", ()))
        self.unties = unties(adapter) and is_tied(self._config, self._names)
        self._small = self._small_files(trust_remote_code)
        self.files = {name for name in base.files - set(TOKENIZER_FILES) if not name.startswith(PICKLES)}
        self.files |= set(self._small)

    @property
    def is_matched(self) -> bool:
        """Whether the adapter's tensors have been checked against the base's."""
        return bool(self._shapes)

    def fetch(self, file: str) -> Path:
        if file in self._small:
            return self._settings / file
        return self._merged / file if self._is_weights(file) else self.base.fetch(file)

    def digest(self, file: str) -> str:
        if self._is_weights(file):
            return self._cache.key({**self._inputs, "file": file})
        return self._cache.digest(self.fetch(file))

    def private_path(self, copies: Path) -> Path | None:
        return self.adapter.source.private_path(copies) or self.base.private_path(copies)

    def size(self, files: Sequence[str]) -> StoredSize:
        size = self.base.size(files)
        before, after = (sum(map(math.prod, shapes.values())) for shapes in (self._shapes, self.shapes(files)))
        if before == after:
            return size
        return StoredSize(size.elements and size.elements + after - before, size.bytes and size.bytes * after // before)

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        return self._shapes | {name: change.shape for name, change in self._changes.items()}

    def lacks(self, what: str, advice: str) -> RecipeError:
        return self.base.lacks(what, advice)

    @cached_property
    def _has_weights(self) -> bool:
        try:
            return bool(self._stored.weight_files)
        except RecipeError:  # Missing weights are reported where they are needed.
            return False

    def _is_weights(self, file: str) -> bool:
        return self._has_weights and file in self._stored.weight_files

    def _refuse_base(self) -> None:
        config = self._config | (self._config.get("text_config") or {})
        if stored := stored_quantization(config, self.base.read_json(MODELOPT_FILE)):
            raise self.adapter.fault(
                f"cannot be merged into {self.base.name}, which is quantized with {stored.label}",
                "Name the 16-bit model that this was made from as the adapter's `base` in the recipe.",
            )
        layouts = {name.removesuffix(".index.json") for name in self.base.files}
        if PICKLES in layouts and SAFETENSORS not in layouts:
            raise self.adapter.fault(
                f"cannot be merged into {self.base.name}, whose weights are pickles",
                "Load that with transformers, save_pretrained it to a folder, and name the folder as `base`.",
            )

    def _small_files(self, trust_remote_code: bool) -> Mapping[str, Source | dict[str, Any]]:
        """Where each of the files that transformers reads from one folder comes from, or its new content."""
        own, base = self.adapter.source, self.base
        theirs = set(TOKENIZER_FILES) if own.files.isdisjoint(VOCABULARY_FILES) else set()
        if own.files & _TEMPLATES or "chat_template" in own.read_json("tokenizer_config.json"):
            theirs -= _TEMPLATES  # They would take precedence over the adapter's.
        theirs |= {"config.json", _GENERATION, *(n for n in base.files if n.endswith(".py") and trust_remote_code)}
        files: dict[str, Source | dict[str, Any]] = dict.fromkeys(theirs & base.files, base)
        files |= dict.fromkeys(own.files & {*TOKENIZER_FILES, _GENERATION}, own)
        changed: dict[str, Any] = {"tie_word_embeddings": False} if self.unties else {}
        if rows := saved_vocab_size(self.adapter):
            changed["vocab_size"] = rows
        if changed:
            files["config.json"] = _changed_config(base.read_json("config.json"), changed)
        index = self._stored.weight_index
        if self.unties and (homes := index.get("weight_map")) and (embeddings := self._names.find(EMBEDDINGS)):
            files[self._stored.index_file] = index | {"weight_map": {self._names.head: homes[embeddings], **homes}}
        return files

    @cached_property
    def _settings(self) -> Path:
        paths = {name: each.fetch(name) for name, each in self._small.items() if isinstance(each, Source)}
        written = {name: each for name, each in self._small.items() if name not in paths}

        def gather(folder: Path) -> None:
            for name, path in paths.items():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
            for name, content in written.items():
                write_json(folder / name, content)

        digests = {name: self._cache.digest(path) for name, path in paths.items()}
        inputs = {"kind": "merged settings", "files": digests, "written": written}
        return self._cache.get_or_build(f"settings of {self.name}", inputs, gather).path

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        """All that the merged weights depend on. Where the adapter and its base are kept is no part of that."""
        config = self.adapter.config
        return {
            "kind": "merged weights",
            "format": MERGE_FORMAT,
            "base": dict(zip(self._stored.weight_files, self._stored.weight_digests(), strict=True)),
            "base_config": self._cache.key(self._config),
            "adapter": self.adapter.source.digest(ADAPTER_WEIGHTS),
            "config": config.model_dump_json(exclude={"base_model_name_or_path", "revision"}),
        }

    @cached_property
    def _merged(self) -> Path:
        return self._cache.get_or_build(self.name, self._inputs, self._merge).path

    def _merge(self, folder: Path) -> None:
        files = {name: TensorFile(self.base.fetch(name), self.base.name) for name in self._stored.weight_files}
        shapes = {name: info.shape for file in files.values() for name, info in file.tensors.items()}
        merger = Merger(self.adapter, plan_changes(self.adapter, shapes, self._config))
        for name in track(list(files), f"Merging {self.name} into {self.base.name}"):
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise RecipeError(f"The index of {self.base.name} names {name}, which is outside it.")
            if merger.changes(files[name]):
                with np.errstate(all="ignore"):  # The merger names the tensor that has a NaN.
                    merger.write(files[name], folder / name)
            else:
                link_or_copy(files[name].path.resolve(), folder / name, link=bool(self.base.cached_copies))


def _changed_config(config: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model reads tie_word_embeddings at both levels, and has its vocabulary in the inner one."""
    if not config.get("text_config"):
        return config | changed
    outer = {key: value for key, value in changed.items() if key in config or key != "vocab_size"}
    return config | outer | {"text_config": config["text_config"] | changed}
