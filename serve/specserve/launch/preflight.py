"""Checks that this machine can serve a repository, before Triton spends minutes loading it."""

import json
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from ..integrity import check_files
from ..machine.checks import ThisMachine, require
from ..runtime.api.manifest import STAGING, Manifest, TensorRtEngine
from ..runtime.backends import backend_named
from ..runtime.backends.hosting import Job
from .endpoints import LaunchError

LOGITS_TYPES = {"float32": model_config_pb2.TYPE_FP32, "float16": model_config_pb2.TYPE_FP16}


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
