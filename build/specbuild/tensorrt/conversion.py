"""Prepares a folder for TensorRT-LLM's converter, and the command that runs it there.

The converter reads every safetensors file that it finds, and changes behaviour if a path's text
holds "vila", "llava", "exaone" or "mpt". So it gets only the files that it needs, under fixed
relative names.
"""

import json
import sys
from pathlib import Path
from typing import Any

from specserve.bench.prompts import read_prompts, spread_evenly

from ..plan import ModelPlan
from .settings import EngineSettings

_MODEL, _CALIBRATION = "model", "calibration"
_SAMPLE_CHARACTERS = 2560  # a little over the 512 tokens at which samples are cut


def convert_command(engine: EngineSettings, out: Path | str) -> list[str]:
    command = [sys.executable, "-m", "specbuild.tensorrt.converter", _MODEL, str(out), f"--dtype={engine.dtype}"]
    options = {
        "tensor-parallel": engine.tensor_parallel,
        "quantization": engine.scheme.algorithm,
        "kv-cache": engine.kv_algorithm,
        "calibration": engine.scheme.calibrated and _CALIBRATION,
        "samples": engine.scheme.calibrated and len(calibration_samples(engine.model)),
    }
    return command + [f"--{name}={value}" for name, value in options.items() if value]


def calibration_samples(model: ModelPlan) -> list[str]:
    """Samples of one length, from all through the file.

    Upstream pads short samples and calibrates on the padding, and for AWQ reads only the first 32.
    """
    prompts = read_prompts(Path(model.spec.calibration)) if model.spec.calibration else []
    text = "\n\n".join(prompt.text for prompt in prompts)
    starts = list(range(0, max(len(text) - _SAMPLE_CHARACTERS, 0) + 1, _SAMPLE_CHARACTERS)) if text else []
    most = 32 if "awq" in model.quantization else 512
    return [text[start : start + _SAMPLE_CHARACTERS] for start in spread_evenly(starts, most)]


def converter_config(model: ModelPlan) -> dict[str, Any]:
    """The checkpoint's config.json, as the transformers 4 beside TensorRT-LLM needs to find it."""
    config = {key: value for key, value in model.checkpoint.config.items() if key not in _DROPPED_KEYS}
    # It does not know rope_parameters, and would silently take a base of 10,000 with no scaling.
    scaling = dict(model.architecture.rope)
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config["architectures"] = [model.architecture.class_name]
    return config


# Calibration loads everything with remote code trusted, so it is not shown any.
_DROPPED_KEYS = ("auto_map", "rope_parameters", "_name_or_path", "transformers_version")


def stage(model: ModelPlan, folder: Path) -> None:
    checkpoint, staged = model.checkpoint, folder / _MODEL
    staged.mkdir()
    for path in checkpoint.fetch_weights():
        (staged / path.name).symlink_to(path.resolve())
    files: dict[str, Any] = {"config.json": converter_config(model)}
    if index := checkpoint.weight_index:
        files["model.safetensors.index.json"] = index
    if texts := calibration_samples(model):
        tokenizer = checkpoint.tokenizer
        (staged / "tokenizer.json").symlink_to(tokenizer.files["tokenizer.json"].resolve())
        # Samples are padded to one length, and the tokenizer's own settings may be too new to load.
        end = tokenizer.tokens[(checkpoint.end_ids or [0])[0]]
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end,
            "pad_token": end,
        }
        (folder / _CALIBRATION).mkdir()
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (folder / _CALIBRATION / "train.jsonl").write_text(lines, encoding="utf-8")
    for name, content in files.items():
        (staged / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
