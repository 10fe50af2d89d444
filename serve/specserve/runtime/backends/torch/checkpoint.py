"""Loads a checkpoint with transformers, onto the devices that its recipe names."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from ...api.errors import SpecserveError
from ...api.manifest import EngineEntry
from ...api.weight_names import WRAPPERS
from ...engine.resources import thread_count
from . import TorchSettings

CACHE_ARGUMENTS = ("cache", "past_key_values")  # Newer releases of transformers have the first name.
_TRIAL_ROWS, _TRIAL_LAYERS, _WORTHWHILE = 4, 14, 0.85


class ModelError(SpecserveError):
    """A model cannot run on the torch backend here."""


def load_causal_lm(folder: Path, entry: EngineEntry) -> Any:
    settings = entry.settings_as(TorchSettings)
    if thread_count() < torch.get_num_threads() or os.environ.get("SPECSERVE_THREADS"):  # torch ignores a CPU quota
        torch.set_num_threads(thread_count())
    placing = placing_of(entry)
    on_cpu = placing["device_map"] == "cpu"
    model = read_causal_lm(folder, entry, "float32" if settings.dtype == "auto" and on_cpu else settings.dtype, placing)
    if on_cpu and not settings.compile:
        choose_linear_layers(model)
    return model


def read_causal_lm(folder: Path, entry: EngineEntry, dtype: str, placing: dict[str, Any]) -> Any:
    transformers.utils.logging.disable_progress_bar()
    settings, config = entry.settings_as(TorchSettings), json.loads((folder / "config.json").read_bytes())
    if entry.quantization == "mxfp4":
        # Its config names no type, and the first shard, from which transformers would guess, may hold only bytes.
        dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16") if dtype == "auto" else dtype
        if settings.expand_mxfp4 or placing["device_map"] == "cpu":  # Otherwise it needs kernels from the hub.
            placing = placing | {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    try:
        model, report = auto_class(config.get("model_type")).from_pretrained(
            str(folder),
            dtype=dtype if dtype == "auto" else getattr(torch, dtype),
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **placing,
            **_renaming(folder),
        )
    except Exception as error:
        raise ModelError(f"transformers {transformers.__version__} cannot load {entry.model}: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ModelError(f"{entry.model} lacks {len(missing)} weights, such as {missing[0]}. Name a whole causal LM.")
    return model.eval().requires_grad_(False)


def _renaming(folder: Path) -> dict[str, Any]:
    """transformers does not know the prefixes that a trainer's wrappers leave in the tensors' names."""
    index = min(folder.glob("*.index.json"), default=None)
    files = [path for name in ("model.safetensors", "pytorch_model.bin") if (path := folder / name).is_file()]
    if index and not files:
        names = json.loads(index.read_bytes())["weight_map"]
    else:
        names = transformers.modeling_utils.load_state_dict(str(files[0]), map_location="meta") if files else ()
    found = {match[0] for name in names for match in WRAPPERS.finditer(name)}
    # The longest go first, since "module." is the end of some others.
    patterns = [("^" if part.startswith("module.") else "") + re.escape(part) for part in sorted(found, key=len)[::-1]]
    return {"key_mapping": dict.fromkeys(patterns, "")} if found else {}


def auto_class(kind: str | None) -> Any:
    """Some language models with a vision tower, such as Mistral 3, are registered only under the second class."""
    from transformers.models.auto import modeling_auto as auto

    if kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or kind not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def placing_of(entry: EngineEntry) -> dict[str, Any]:
    """The arguments of `from_pretrained` that say where the model goes."""
    settings = entry.settings_as(TorchSettings)
    device, gpus = settings.device, settings.gpus
    if device == "cpu" or (device == "auto" and not gpus and not torch.cuda.is_available()):
        return {"device_map": "cpu"}
    gpus, visible = gpus or [0], torch.cuda.device_count() if torch.cuda.is_available() else 0
    if max(gpus) >= visible:
        raise ModelError(
            f"{entry.model} is to run on GPU {max(gpus)}, but torch {torch.__version__} sees {visible} GPUs. "
            "Run `specserve doctor`, or set `device: cpu`."
        )
    if len(gpus) == 1:
        return {"device_map": f"cuda:{gpus[0]}"}
    return {"device_map": "balanced", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}}


class WeightsFirstLinear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        product = torch.mm(self.weight, x.reshape(-1, x.shape[-1]).T).T.contiguous()
        return (product if self.bias is None else product + self.bias).view(*x.shape[:-1], self.out_features)


def choose_linear_layers(model: Any) -> None:
    """On a CPU, verifying pays only if several rows cost little more than one.

    Some BLAS builds read the weights once for every row of x @ W.T, and only once in all for W @ x.T, so both are
    tried on this machine.
    """
    layers = [module for module in model.modules() if type(module) is torch.nn.Linear]

    def seconds(kind: Any) -> float:
        started = time.perf_counter()
        for layer in layers[:_TRIAL_LAYERS]:
            kind.forward(layer, layer.weight.new_ones(_TRIAL_ROWS, layer.in_features))
        return time.perf_counter() - started

    usual, other = [], []
    for _ in range(3):
        usual.append(seconds(torch.nn.Linear))
        other.append(seconds(WeightsFirstLinear))
    if min(other) < _WORTHWHILE * min(usual):
        for layer in layers:
            layer.__class__ = WeightsFirstLinear
