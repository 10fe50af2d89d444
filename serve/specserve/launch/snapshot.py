"""Checks a repository before Triton loads it, and gives the server a copy that a later build cannot change.

Code, configuration and the tokenizer may be read at any time, so they are copied. Weights are too large for that, and
get symbolic links. They are read or opened while the model loads, and an open file outlives its name.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from ..machine.checks import ThisMachine, require
from ..runtime.api.manifest import OWN_PREFIX, STAGING, Manifest, TensorRtEngine
from ..runtime.backends import backend_named
from ..runtime.backends.hosting import Job
from .endpoints import LaunchError
from .integrity import check_files

LOGITS_TYPES = {"float32": model_config_pb2.TYPE_FP32, "float16": model_config_pb2.TYPE_FP16}
COPIED_BYTES = 64 * 2**20  # the most that is copied, with the smallest files first
_SKIPPED = {STAGING, "__pycache__"}


def take_snapshot(root: Path, snapshot: Path) -> None:
    """Copy the repository at the absolute path `root` to `snapshot`, which must not exist yet."""
    try:
        room = COPIED_BYTES
        for size, name in sorted(_mirror_folders(root, snapshot)):
            # `LocalClient` also runs on Windows, where only an administrator may make links.
            if (size <= room and _may_be_copied(root / name)) or os.name == "nt":
                shutil.copy(root / name, snapshot / name)
                room -= size
            else:
                (snapshot / name).symlink_to(root / name)
    except OSError as error:
        raise LaunchError(
            f"The small files of {root} could not be copied to {snapshot}: {error}. "
            f"Set TMPDIR to a folder with {COPIED_BYTES // 2**20} MiB free."
        ) from error


def _mirror_folders(root: Path, snapshot: Path) -> list[tuple[int, Path]]:
    """Make the same folders, and return each file's size and its path from the root."""
    files = []
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = set(folders) - _SKIPPED
        (snapshot / Path(parent).relative_to(root)).mkdir()
        paths = [Path(parent, name) for name in names if not name.startswith(OWN_PREFIX)]
        files += [(path.stat().st_size, path.relative_to(root)) for path in paths if path.is_file()]
    return files


def _may_be_copied(path: Path) -> bool:
    """A library stays where it is, because the temporary folder may be mounted with `noexec`."""
    return path.suffix != ".so" and os.access(path, os.R_OK)


def check_servable(root: Path, manifest: Manifest, checksums: bool = True) -> None:
    if (root / STAGING).exists():
        raise LaunchError(f"A build into {root} is running or was killed. Let it finish, or run it again.")
    for folder in root.iterdir():
        if folder.is_dir() and not (folder / "config.pbtxt").exists():
            raise LaunchError(f"Triton would take {folder} for a model and fail. Move it, or build into a new folder.")
    check_files(root, manifest, checksums=False)
    job = Job(serves=True, gpus=manifest.gpus, manifest=manifest)
    require(ThisMachine().check(backend_named(manifest.backend), job), LaunchError)
    for entry in manifest.engines:
        if entry.tensorrt:
            _check_logits_type(root, entry.path, entry.tensorrt)
    if checksums:  # last, since it takes the longest
        check_files(root, manifest, checksums=True)


def stored_config(folder: Path) -> Any:
    """The configuration of the Triton model in a folder."""
    file = folder / "config.pbtxt"
    try:
        return text_format.Parse(file.read_bytes(), model_config_pb2.ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise LaunchError(f"{file} is not a valid model configuration: {error}") from error


def _check_logits_type(root: Path, path: str, engine: TensorRtEngine) -> None:
    """Triton's backend does not compare the config with the engine, and reads logits of the wrong type as garbage."""
    actual = json.loads((root / path / "config.json").read_bytes())["pretrained_config"]["logits_dtype"]
    file, config = root / engine.triton_model / "config.pbtxt", stored_config(root / engine.triton_model)
    for tensor in [*config.input, *config.output]:
        if tensor.name.endswith("_logits") and tensor.data_type != LOGITS_TYPES.get(actual):
            raise LaunchError(
                f"{file} declares {tensor.name} as {model_config_pb2.DataType.Name(tensor.data_type)}, but the "
                f"engine's logits are {actual}. Write the repository again with `specserve build` or `repo`."
            )
