"""Opens what a recipe names as a model: a checkpoint, or an adapter together with its base."""

import os
from pathlib import Path

from specserve.runtime.api.errors import brief

from ...errors import GGUF, RecipeError
from ...recipe import ModelName, ModelSpec
from ...store.cache import Cache
from .files import PICKLES, SAFETENSORS
from .lora.adapter import Adapter
from .lora.source import MergedSource
from .sources import ADAPTER_CONFIG, FolderSource, HubSource, Source

_NAME_THE_BASE = (
    "Name the base's hub id or folder as `base`, beside `model` in the recipe, "
    f"or as base_model_name_or_path in its {ADAPTER_CONFIG}."
)


def open_source(spec: ModelSpec, cache: Cache) -> Source:
    source = open_files(spec, cache)
    if spec.base and ADAPTER_CONFIG not in source.files:
        raise RecipeError(f"`base` is set, but {source.name} has no {ADAPTER_CONFIG}, so it needs none. Remove it.")
    if not (spec.base or is_adapter(source)):
        return source
    adapter = Adapter(source)
    return MergedSource(adapter, _open_base(adapter, spec.base, cache), cache, spec.trust_remote_code)


def reach(name: ModelName | ModelSpec, cache: Cache) -> Source:
    """The named files, whatever they hold."""
    if name.is_local and not os.path.isdir(name.model):  # A recipe for `deploy` may name a folder of the pods.
        raise RecipeError(f"{name.model} is not a folder on this machine.")
    return FolderSource(Path(name.model), cache) if name.is_local else HubSource(name.model, name.revision, cache)


def open_files(name: ModelName | ModelSpec, cache: Cache) -> Source:
    source = reach(name, cache)
    suffixes = {Path(file).suffix.lower() for file in source.files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes and not _has_own_weights(source):
        raise RecipeError(f"{source.name} has its weights only as GGUF. {GGUF}.")
    return source


def is_adapter(source: Source) -> bool:
    """Some trainers put a config.json beside an adapter, and some leave its config beside the merged model."""
    return ADAPTER_CONFIG in source.files and not _has_own_weights(source)


def _has_own_weights(source: Source) -> bool:
    return any(file.removesuffix(".index.json") in (SAFETENSORS, PICKLES) for file in source.files)


def _open_base(adapter: Adapter, given: ModelName | None, cache: Cache) -> Source:
    if not (name := given or adapter.base):
        named = adapter.config.base_model_name_or_path
        where = f"was trained on {brief(named, 200)}, which is a path on its trainer's machine"
        raise adapter.fault(where if named else "does not name its base", _NAME_THE_BASE)
    try:
        base = open_files(name, cache)
    except RecipeError as error:
        raise adapter.fault("has a base that cannot be opened", f"{error} {_NAME_THE_BASE}") from error
    if is_adapter(base):
        raise adapter.fault(f"has the base {base.name}, which is an adapter too")
    return base
