"""Whether this machine can serve a repository, found out before Triton spends minutes loading it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from ..cli.progress import say
from ..integrity import check_files
from ..machine.checks import Fault, driver_fault, openai_fault, pyarrow_fault
from ..machine.gpu_catalog import Gpu, is_called
from ..machine.nvml import visible_gpus
from ..machine.packages import TARGETED_RELEASE, has_llm_api, image_for, require_extra, tensorrt_llm_version
from ..runtime.api.manifest import STAGING, Manifest, TensorRtEngine
from ..runtime.backends import BACKENDS
from .endpoints import LaunchError
from .triton import system_binary

LOGITS_TYPES = {"float32": model_config_pb2.TYPE_FP32, "float16": model_config_pb2.TYPE_FP16}


def check_servable(root: Path, manifest: Manifest, checksums: bool = True) -> None:
    if (root / STAGING).exists():
        raise LaunchError(f"A build into {root} is running or was killed. Let it finish, or run it again.")
    for folder in root.iterdir():
        if folder.is_dir() and not (folder / "config.pbtxt").exists():
            raise LaunchError(f"Triton would take {folder} for a model and fail. Move it, or build into a new folder.")
    check_files(root, manifest, checksums=False)
    if (backend := BACKENDS.get(manifest.backend)) is None:
        raise LaunchError(f"{root} is for the {manifest.backend} backend, which this release lacks. Upgrade specserve.")
    if backend.modules:
        require_extra(backend.name, f"Serving a {backend.name} repository")
    if backend.in_nvidia_image and not backend.orchestrator:  # Its public model imports TensorRT-LLM itself.
        _check_llm_api(manifest)
    for entry in manifest.engines:
        if entry.tensorrt:
            _check_logits_type(root, entry.path, entry.tensorrt)
            _check_software(entry.tensorrt)
            _check_gpus(entry.tensorrt)
    if any(entry.tensorrt for entry in manifest.engines):
        _refuse(driver_fault())
    if checksums:  # last, since it takes the longest
        check_files(root, manifest, checksums=True)


def stored_config(folder: Path) -> Any:
    """The configuration of the Triton model in a folder."""
    file = folder / "config.pbtxt"
    try:
        return text_format.Parse(file.read_bytes(), model_config_pb2.ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise LaunchError(f"{file} is not a valid model configuration: {error}") from error


def _check_llm_api(manifest: Manifest) -> None:
    installed = tensorrt_llm_version()
    if not (installed and has_llm_api(installed)):
        here = f"this machine has {installed}" if installed else "it is not installed here"
        raise LaunchError(
            f"The llmapi backend needs TensorRT-LLM {TARGETED_RELEASE} or later, and {here}. Serve it in {image_for()}."
        )
    _check_programs(f"Serve it in {image_for()}")
    _visible_gpu(manifest.name, max(manifest.gpus), visible_gpus())
    _refuse(driver_fault(), pyarrow_fault(), openai_fault())


def _refuse(*faults: Fault | None) -> None:
    if found := [str(fault) for fault in faults if fault]:
        raise LaunchError("\n".join(found))


def _check_logits_type(root: Path, path: str, engine: TensorRtEngine) -> None:
    """The backend does not compare these, and reads logits of the wrong type as garbage."""
    actual = json.loads((root / path / "config.json").read_bytes())["pretrained_config"]["logits_dtype"]
    file, config = root / engine.triton_model / "config.pbtxt", stored_config(root / engine.triton_model)
    for tensor in [*config.input, *config.output]:
        if tensor.name.endswith("_logits") and tensor.data_type != LOGITS_TYPES.get(actual):
            raise LaunchError(
                f"{file} declares {tensor.name} as {model_config_pb2.DataType.Name(tensor.data_type)}, but the "
                f"engine's logits are {actual}. Write the repository again with `specserve build` or `repo`."
            )


def _check_software(engine: TensorRtEngine) -> None:
    installed, way_out = tensorrt_llm_version(), f"Serve it in {image_for(engine.version)}"
    if installed != engine.version:
        here = f"this machine has {installed}" if installed else "it is not installed here"
        raise LaunchError(
            f"{engine.triton_model} was built with TensorRT-LLM {engine.version}, and {here}. "
            f"{way_out}, or build it again where it will run."
        )
    _check_programs(way_out)


def _check_programs(way_out: str) -> None:
    for program, found in (("tritonserver", system_binary()), ("mpirun", shutil.which("mpirun"))):
        if not found:
            raise LaunchError(f"TensorRT-LLM needs {program}, which is not on PATH. {way_out}.")


def _check_gpus(engine: TensorRtEngine) -> None:
    gpus = visible_gpus()
    for number in engine.gpus:
        gpu = _visible_gpu(engine.triton_model, number, gpus)
        if engine.gpu_name is None or is_called(gpu, engine.gpu_name):
            continue
        mismatch = f"{engine.triton_model} was built for {engine.gpu_name}, but GPU {number} is {gpu.name}."
        # Release 0.1 recorded the card's name for an engine built on a slice, so this may still be the right slice.
        if not is_called(replace(gpu, name=gpu.card_name), engine.gpu_name):
            raise LaunchError(
                f"{mismatch} An engine runs only on the model of GPU that built it: "
                f"build it here, in {image_for(engine.version)}."
            )
        say(f"Warning: {mismatch} Unless it was built on such a slice, it may not fit or run. Build it here.")


def _visible_gpu(model: str, number: int, gpus: list[Gpu]) -> Gpu:
    if number >= len(gpus):
        raise LaunchError(
            f"{model} runs on GPU {number}, but {len(gpus)} GPUs are visible. "
            "Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and Docker's --gpus."
        )
    return gpus[number]
