"""Makes a snapshot of an older repository into one that this release could have built, so that it gets every fix.

A snapshot's files may be links to the user's own. Each is therefore removed before it is written again.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

import specserve
from specserve.launch.integrity import sha256_of
from specserve.launch.snapshot import stored_config
from specserve.runtime.api.files import writing_to
from specserve.runtime.api.manifest import FILE_NAME, EngineEntry, Manifest, Role
from specserve.runtime.backends.cpu import compiler
from specserve.runtime.backends.tensorrt import TensorRtSettings

from ..models.config import normalize_config
from ..store.templates import RUNTIME_NAME, configure_draft, describe_in, public_code, read_config, write_config
from . import is_format_1


def is_older(manifest: Manifest) -> bool:
    """Whether the repository's code is not this release's. A later release's repository keeps its own."""
    return not _is_later(manifest) and any(
        manifest.files.get(name, {}).get("sha256") != sha256_of(source)
        for name, source in public_code(manifest.name).items()
    )


def _is_later(manifest: Manifest) -> bool:
    with suppress(InvalidVersion):
        return Version(manifest.built_by.removeprefix("specserve ")) > Version(specserve.__version__)
    return False


def upgrade_snapshot(snapshot: Path, manifest: Manifest) -> None:
    """Even in this release's repository, an engine's settings are read again, since its config may have been tuned."""
    has_old_code = is_older(manifest)
    if not has_old_code and (_is_later(manifest) or not manifest.target.tensorrt):
        return
    with writing_to(snapshot.parent, "TMPDIR"):
        if has_old_code:
            _replace_code(snapshot, manifest)
            _upgrade_public_config(snapshot, manifest)
        target = _upgraded(snapshot, manifest.target, "target")
        draft = manifest.draft and _upgraded(snapshot, manifest.draft, "draft")
        _write_json(snapshot / FILE_NAME, replace(manifest, target=target, draft=draft).to_json())
        if (snapshot / target.path / "engine.json").exists():
            _replace_kernels((snapshot / target.path).with_name(compiler.FOLDER))


def _replace_code(snapshot: Path, manifest: Manifest) -> None:
    shutil.rmtree(snapshot / manifest.name / "1" / RUNTIME_NAME)
    for name, source in public_code(manifest.name).items():
        (path := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        shutil.copyfile(source, path)


def _upgrade_public_config(snapshot: Path, manifest: Manifest) -> None:
    """The runtime decides the tensors and the description. Anything else may have been tuned by hand, and stays."""
    from specserve.runtime.text.tokenizer import Tokenizer

    config, current = stored_config(snapshot / manifest.name), read_config("public")
    config.max_batch_size = current.max_batch_size
    for kind in ("input", "output"):
        config.ClearField(kind)
        getattr(config, kind).extend(getattr(current, kind))
    describe_in(config, manifest, Tokenizer(snapshot / manifest.tokenizer, manifest.chat).chat)
    _write_config(snapshot, config)


def _upgraded(snapshot: Path, entry: EngineEntry, role: Role) -> EngineEntry:
    folder = snapshot / entry.path
    if engine := entry.tensorrt:
        parameters = _upgrade_engine_config(snapshot, engine.triton_model, role).parameters
        pool = parameters["max_tokens_in_paged_kv_cache"].string_value.strip()
        built = json.loads((folder / "config.json").read_bytes())
        settings = TensorRtSettings(
            takes_bias=built["pretrained_config"]["vocab_size"] == engine.padded_vocab_size,
            kv_tokens=int(pool) if pool.isdecimal() else None,  # The backend ignores a value that is not a number.
            max_num_tokens=built["build_config"]["max_num_tokens"],
        )
        return replace(entry, settings=entry.settings | asdict(settings))
    if is_format_1(folder):
        _convert_in_place(folder)
    elif (config := folder / "config.json").exists():
        # Release 0.1.0 kept a checkpoint's config as it was saved, in spellings that some loaders misread.
        _write_json(config, normalize_config(json.loads(config.read_bytes()), entry.model))
    return entry


def _upgrade_engine_config(snapshot: Path, triton_model: str, role: Role) -> Any:
    """Add the tensors that an engine's model lacks. The others stay, because their types follow the engine."""
    config, current = stored_config(snapshot / triton_model), read_config("engine")
    for kind in ("input", "output"):
        known = {tensor.name for tensor in getattr(config, kind)}
        getattr(config, kind).extend(tensor for tensor in getattr(current, kind) if tensor.name not in known)
    if not config.dynamic_batching.ByteSize():  # It batched nothing, and cost each call a thread's wake-up.
        config.ClearField("dynamic_batching")
    if role == "draft":
        configure_draft(config)
    _write_config(snapshot, config)
    return config


def _convert_in_place(folder: Path) -> None:
    from .cpu_engine import convert_engine

    convert_engine(folder, converted := folder.with_suffix(".converted"))
    shutil.rmtree(folder)
    converted.rename(folder)


def _replace_kernels(folder: Path) -> None:
    """If the cache cannot be written, the runtime compiles the kernels for itself, at each start."""
    from ..store.cache import Cache
    from ..store.kernels import cached_kernels

    if compiler.stored_library(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.symlink_to(cached_kernels(Cache()).path, target_is_directory=True)


def _write_config(snapshot: Path, config: Any) -> None:
    (snapshot / config.name / "config.pbtxt").unlink()
    write_config(config, snapshot)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.unlink()
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
