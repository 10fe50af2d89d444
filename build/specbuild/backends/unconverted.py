"""The builder for backends that need no conversion. It puts a checkpoint's own files into the repository."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specserve.runtime.api.manifest import EngineEntry, Footprint, Role
from specserve.runtime.backends import BACKENDS

from ..errors import RecipeError, refuse_errors
from ..models.checkpoint import Checkpoint, CheckpointFiles
from ..models.checkpoint.quantization import MODELOPT_FILE
from ..models.checkpoint.tensors import shapes_in
from ..models.config import normalize_config
from ..models.heads import HeadPlan, check_fetched_head, holds_head
from ..models.heads.rewriting import rewritten_head
from ..models.plan import ModelPlan, Plan
from ..models.sizes import checkpoint_bytes, sizes_of
from ..recipe import ModelSpec
from ..store.cache import Entry, read_json, write_json
from ..store.output import Staging, link_or_copy
from .builder import Builder, BuildFootprint

_SETTINGS = ("config.json", "generation_config.json", MODELOPT_FILE, "quant_cfg.json", "quantize_config.json")


class UnconvertedBuilder(Builder):
    @abstractmethod
    def settings(self, model: ModelPlan) -> dict[str, Any]:
        """The backend's class of settings for the model, as the manifest stores it."""

    def footprint(self) -> list[Footprint]:
        """The weights as they are stored, and a KV cache in 16 bits. A backend that knows better overrides this."""
        parts, on_cpu = [], BACKENDS[self._plan.recipe.backend].device == "cpu"
        for model in self._plan.models:
            ranks, size = model.spec.ranks, checkpoint_bytes(model.checkpoint)
            gpus = [] if on_cpu else model.spec.gpus or list(range(ranks))
            kv = sizes_of(model.checkpoint).kv_bytes_per_token(2, ranks)
            parts.append(Footprint(model.role, gpus, size / ranks, 0, kv, model.max_seq_len, files=size))
        return parts

    def build_footprint(self) -> BuildFootprint:
        """The repository's files are hard links to the downloaded or merged ones. A merge's base may stay too."""
        checkpoints = [model.checkpoint for model in self._plan.models]
        bases = sum(checkpoint_bytes(each) for each in checkpoints if each.source.cached_copies > 1)
        return BuildFootprint(bases + sum(part.files for part in self.footprint()))

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        return [f"# {model.label}: link or copy its config and weights"]

    def engine(self, model: ModelPlan) -> Entry:
        return self._copied(model.checkpoint, model.spec, _settled_files(model.checkpoint))

    def head_files(self, head: HeadPlan) -> Entry:
        """The head's files, as the backend loads them."""
        if head.has_files:
            return self._copied_head(head, {})
        names = {name: own for own, name in head.stored_names(shapes_in(head.checkpoint.fetch_weights())).items()}
        return rewritten_head(head, self._plan.recipe.backend, {"method": head.method}, names.get, self._cache)

    def holds_head(self, head: HeadPlan, folder: Path) -> bool:
        return holds_head(head, folder)

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return {}

    def _small_files(self, checkpoint: CheckpointFiles) -> tuple[str, ...]:
        """The files beside the weights that the backend reads, if the checkpoint has them."""
        return _SETTINGS

    def _copied_head(self, head: HeadPlan, settled: Mapping[str, dict[str, Any]]) -> Entry:
        entry = self._copied(head.checkpoint, head.spec.model_copy(update={"trust_remote_code": False}), settled)
        refuse_errors(check_fetched_head(head, entry.path))
        return entry

    def _copied(self, checkpoint: CheckpointFiles, spec: ModelSpec, settled: Mapping[str, dict[str, Any]]) -> Entry:
        """The checkpoint's config and weights, with the `settled` files in place of its own."""
        source = checkpoint.source
        small = [name for name in self._small_files(checkpoint) if name in source.files]
        small += [checkpoint.index_file] if checkpoint.weight_index else []
        small += [name for name in sorted(source.files) if name.endswith(".py") and spec.trust_remote_code]

        def build(folder: Path) -> None:
            for name in (*small, *checkpoint.weight_files):
                path, destination = source.fetch(name).resolve(), folder / name
                if not destination.resolve().is_relative_to(folder.resolve()):
                    raise RecipeError(f"The index of {checkpoint.name} names {name}, which is outside it.")
                # A hard link is safe only for a cache, since users may edit their own files.
                link_or_copy(path, destination, link=bool(source.cached_copies))
            for name, content in settled.items():
                write_json(folder / name, content)  # This replaces a link, and leaves the hub's file alone.

        digests = {name: self._cache.digest(source.fetch(name)) for name in small}
        inputs = {
            "kind": "checkpoint",
            "files": digests | dict(zip(checkpoint.weight_files, checkpoint.weight_digests(), strict=True)),
            **({"settled": settled} if settled else {}),
        }
        return self._cache.get_or_build(checkpoint.name, inputs, build)

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        for model in self._plan.models:
            folder, checkpoint = folders[model.role], model.checkpoint
            config = normalize_config(read_json(folder / "config.json"), str(folder))
            if config != checkpoint.config or not all((folder / name).is_file() for name in checkpoint.weight_files):
                raise RecipeError(
                    f"{folder} does not hold the config and weights of the {model.label}. "
                    "Make it with `specserve engines`."
                )
        return self._plan

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        entries = super().install(engines, staging)
        for model in self._plan.models:  # A folder from elsewhere may still hold the checkpoint's uncorrected files.
            for name, content in _settled_files(model.checkpoint).items():
                staging.replace(f"{entries[model.role].path}/{name}", content)
        return {m.role: replace(entries[m.role], settings=self.settings(m)) for m in self._plan.models}


def _settled_files(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Corrected versions of the files that some release of a loader would misread, or would need and not find."""
    files = {} if checkpoint.config == checkpoint.read_json("config.json") else {"config.json": checkpoint.config}
    if (stored := checkpoint.quantization) and stored.algorithm and MODELOPT_FILE not in checkpoint.source.files:
        files[MODELOPT_FILE] = stored.modelopt_file()
    return files
