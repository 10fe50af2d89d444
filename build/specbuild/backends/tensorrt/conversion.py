"""Prepares a folder for TensorRT-LLM's converter, and the command that runs it there.

The converter reads every safetensors file that it finds, and changes behaviour if a path's text
holds "vila", "llava", "exaone" or "mpt". So it gets only the files that it needs, under fixed
relative names.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

from specserve.bench.prompts import read_prompts, spread_evenly

from ...errors import RecipeError
from ...models.architecture import window_period
from ...models.checkpoint.quantization import MODELOPT_FILE
from ...models.checkpoint.tensors import FLOATS, TensorInfo, is_weight, read_tensors
from ...models.config import GEMMAS, decoder_config, with_defaults
from ...models.plan import ModelPlan
from .settings import EngineSettings

_MODEL, _CALIBRATION = "model", "calibration"
_SAMPLE_CHARACTERS = 2560  # a little over the 512 tokens at which samples are cut
_AS_ROUTED, _RENORMALIZED = 0, 1  # of MoeConfig.ExpertScaleNormalizationMode
# Calibration always trusts remote code, so any mention of such code is removed.
_DROPPED_KEYS = ("auto_map", "rope_parameters", "_name_or_path", "transformers_version", "quantization_config")


def convert_command(engine: EngineSettings, out: Path | str) -> list[str]:
    command = [
        sys.executable,
        "-m",
        "specbuild.backends.tensorrt.converter",
        _MODEL,
        str(out),
        f"--dtype={engine.dtype}",
    ]
    stored = engine.model.checkpoint.quantization
    options = {
        "tensor-parallel": engine.tensor_parallel,
        "expert-parallel": engine.expert_parallel > 1 and engine.expert_parallel,
        "quantization": engine.scheme.algorithm,
        "kv-cache": engine.kv_algorithm,
        "packing": stored and not stored.algorithm and stored.method,
        "group-size": stored and stored.group_size,
        "calibration": engine.calibrates and _CALIBRATION,
        "samples": engine.calibrates and len(calibration_samples(engine.model)),
    }
    return command + [f"--{name}={value}" for name, value in options.items() if value]


def calibration_samples(model: ModelPlan) -> list[str]:
    """Calibration samples of equal length, spread evenly over the file.

    Upstream pads short samples and calibrates on the padding, and for AWQ reads only the first 32.
    """
    prompts = read_prompts(Path(model.spec.calibration)) if model.spec.calibration else []
    text = "\n\n".join(part for prompt in prompts for part in (prompt.text, *prompt.later_turns))
    starts = list(range(0, max(len(text) - _SAMPLE_CHARACTERS, 0) + 1, _SAMPLE_CHARACTERS)) if text else []
    most = 32 if "awq" in model.quantization else 512
    return [text[start : start + _SAMPLE_CHARACTERS] for start in spread_evenly(starts, most)]


def converter_config(model: ModelPlan) -> dict[str, Any]:
    """The checkpoint's config.json, as the transformers 4 beside TensorRT-LLM needs to find it."""
    shape, decoder = model.architecture, decoder_config(model.checkpoint.config)
    config = {key: value for key, value in decoder.items() if key not in _DROPPED_KEYS}
    config |= {"architectures": [shape.class_name], "rope_theta": shape.rope["rope_theta"]}
    if shape.family != "phi3":  # Phi-3's config class accepts only the spelling that is already there.
        config["rope_scaling"] = shape.rope_scaling
    if shape.family in GEMMAS:  # The converter reads this key, where transformers reads another.
        config["hidden_act"] = "gelu_pytorch_tanh"
    if shape.family == "gemma3_text":  # The converter looks for the scaling under a name that no checkpoint uses.
        config["rotary_scaling"] = shape.rope_scaling
    if shape.family == "granite":  # The converter takes this key's square root, so it must not be null.
        config["head_dim"] = shape.head_size
    return config


def stage(model: ModelPlan, folder: Path) -> None:
    checkpoint, staged = model.checkpoint, folder / _MODEL
    staged.mkdir()
    weights = checkpoint.fetch_weights()
    _check_tensors(model, read_tensors(weights))
    for path in weights:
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


def _check_tensors(model: ModelPlan, tensors: dict[str, TensorInfo]) -> None:
    """The converter would read quantized numbers as plain ones, and make up weights that it does not find."""
    checkpoint = model.checkpoint
    for name, info in tensors.items():
        if is_weight(name) and info.dtype not in FLOATS and (not checkpoint.quantization or "lm_head" in name):
            raise RecipeError(
                f"{name} of {checkpoint.name} is {info.dtype}, but the converter would read it as 16-bit floats. "
                f"Name the original checkpoint, or one with its {MODELOPT_FILE} and a head that is not quantized."
            )
    prefix = "language_model." if "text_config" in checkpoint.config else ""
    for layer in range(model.architecture.layers):
        if (name := f"model.layers.{layer}.input_layernorm.weight") not in tensors and prefix + name not in tensors:
            raise RecipeError(f"{checkpoint.name} has no tensor {prefix}{name}. Check that its config.json is its own.")


def corrections(model: ModelPlan) -> dict[str, Any]:
    """Settings that TensorRT-LLM's model classes implement, but that its converter reads wrongly or not at all.

    They are written into the converted checkpoint's config.json, from which `trtllm-build` makes the network. None
    changes a weight. An engine from elsewhere is checked for the same values. A dot marks a key within a section.
    """
    shape, config = model.architecture, model.checkpoint.text_config
    if shape.family in ("qwen2_moe", "qwen3_moe"):
        # The converter never reads norm_topk_prob, which every published Qwen3 sets.
        return {"moe.normalization_mode": _RENORMALIZED if config.get("norm_topk_prob") else _AS_ROUTED}
    if shape.family == "gemma3_text":
        # The converter ignores layer_types. The rope tables depend on the scaling, so `converter_config` sets it too.
        return {"rotary_scaling": shape.rope_scaling, "_sliding_window_pattern": window_period(shape.windows)}
    if shape.family == "granite":
        # The converter takes a multiplier of exactly 1 to mean the usual scale.
        return {"attention_multiplier": with_defaults(config)["attention_multiplier"] * math.sqrt(shape.head_size)}
    return {}


def corrected(config: dict[str, Any], model: ModelPlan) -> dict[str, Any]:
    config = dict(config)
    for name, value in corrections(model).items():
        section, _, key = name.rpartition(".")
        config |= {section: config[section] | {key: value}} if section else {key: value}
    return config
