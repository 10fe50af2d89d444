"""Runs in vLLM's Python, and reports what its registry knows. test_catalog.py compares that with our catalog.

To move the catalog to another release, run this file with the argument `--write`, in the environment of
`support.vllm.environment`.
"""

# ruff: noqa: E402 (the plugin must be loaded before vLLM's models are)

import ast
import importlib
import inspect
import json
import sys
import textwrap
import typing
from contextlib import suppress
from pathlib import Path

from vllm.plugins import load_general_plugins

load_general_plugins()

from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig, model, speculative
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.models import interfaces, registry

TABLE = Path(__file__).parents[2] / "build/specbuild/backends/vllm/architectures.txt"


def gpu_class(name):
    """Some families have a class for each kind of device, chosen when their package is first imported."""
    entry = registry.ModelRegistry.models[name]
    if entry.module_name.startswith("vllm.models."):
        for part in ("nvidia.model", "common.vl_model", "nvidia.vl_model"):
            with suppress(ImportError, AttributeError):
                module = importlib.import_module(f"{entry.module_name}.{part}")
                return getattr(module, entry.class_name.replace("GlmMoeDsa", "DeepseekV32"))
    return entry.load_model_cls()


def architectures():
    found, unread = {}, {}
    names = {
        **registry._TEXT_GENERATION_MODELS,
        **registry._MULTIMODAL_MODELS,
        **registry._TRANSFORMERS_SUPPORTED_MODELS,
    }
    for name in sorted(names):
        try:
            cls = gpu_class(name)
        except Exception as error:
            unread[name] = repr(error)
            continue
        info = registry._ModelInfo.from_model_cls(cls)
        if info.is_text_generation_model and not info.supports_transcription_only:
            features = {
                "multimodal": info.supports_multimodal,
                "recurrent": info.is_hybrid or info.is_attention_free,
                "adapters": info.supports_lora,
                "stages": info.supports_pp,
                "taps": interfaces.supports_eagle3(cls),
            }
            found[name] = [feature for feature, has in features.items() if has]
    return found, unread


def with_mtp():
    """The model types and the architectures from which vLLM makes an MTP head, found by trying each that it names."""
    source = ast.parse(textwrap.dedent(inspect.getsource(SpeculativeConfig.hf_config_override)))
    words = {node.value for node in ast.walk(source) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    heads, found = typing.get_args(speculative.MTPModelTypes), []
    for word in sorted(words - {*heads, *registry._SPECULATIVE_DECODING_MODELS}):
        layers = dict.fromkeys(
            ("num_nextn_predict_layers", "mtp_num_hidden_layers", "hc_count", "num_attention_heads"), 1
        )
        layers |= {"mtp_config": dict(layers), "mtp_num_experts": 1, "mtp_num_experts_per_tok": 1, "layer_types": []}
        config = PreTrainedConfig(architectures=[word])
        config.text_config = PreTrainedConfig(architectures=[word])
        config.model_type = word
        config.text_config.model_type = {"nemotron4": "nemotron4_text"}.get(
            word, "nemotron_h" * word.startswith("NemotronH")
        )
        for part in (config, config.text_config):
            part.__dict__.update(layers)
        with suppress(AttributeError, TypeError, ValueError, KeyError):
            head = SpeculativeConfig.hf_config_override(config)
            if head.model_type in heads and head.architectures[0] in registry._SPECULATIVE_DECODING_MODELS:
                found.append(word)
    return found


found, unread = architectures()
if sys.argv[1:] == ["--write"]:
    lines = TABLE.read_text().splitlines()
    rows = [" ".join([name, *features]) for name, features in found.items()]
    rows += [line for line in lines if line.split()[0] in unread]
    TABLE.write_text("\n".join([*(line for line in lines if line.startswith("#")), *sorted(rows), ""]))
least_sm = {
    name: quantization.get_quantization_config(name).get_min_capability() for name in quantization.QUANTIZATION_METHODS
}
facts = {
    "architectures": found,
    "unread": unread,
    "mtp": with_mtp(),
    "quantizations": least_sm,
    "modelopt": {
        name: least_sm[modelopt.LINEAR_ALGOS.get(name, ["modelopt_mixed"])[0]] for name in modelopt.QUANT_ALGOS
    },
    "no_float16": list(model._FLOAT16_NOT_SUPPORTED_MODELS),
}
print(json.dumps(facts))
