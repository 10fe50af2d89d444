"""What a release of TensorRT-LLM can run. That is read from its source, because importing it needs a GPU."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ...api.heads import HeadShape
from . import HeadSettings

_HOST = "SpecDecOneEngineForCausalLM"
_HEAD_FILES = ("_torch/models/modeling_speculative.py", "_torch/models/modeling_dflash.py")
_OTHER_FILES = ("_torch/speculative/interface.py", "llmapi/llm_args.py")
# Upstream skips a config key that it does not know, so a feature counts only if its pattern is in the source.
_MARKS = {
    "dflash": r"class DFlashDecodingConfig\(",
    "dflash_windows": r"get_layer_attention_window\(",
    "norm_output": r'"return_hidden_post_norm"',
    "norm_before_fc": r'"norm_before_fc"',
    "fc_norm": r'"fc_norm"',
    "further_layers": r'"next_layer_regular"',
    "own_cache": r"use_separate_draft_kv_cache",
    "frozen_seed": r"self\.seed = 0\b",  # A CUDA graph replays a Python integer as it was captured.
}


@dataclass(frozen=True)
class Release:
    version: str
    architectures: frozenset[str]
    hosts: frozenset[str]  # the architectures that can run a head, or the suffix automaton, inside themselves
    mtp_types: frozenset[str]  # the values of model_type whose MTP layers it has
    features: frozenset[str]  # keys of _MARKS

    def lacks(self, shape: HeadShape | None, settings: HeadSettings, target: Mapping[str, Any]) -> Iterator[str]:
        """What a head needs and this release does not have. MTP has no `shape`, and `target` is a config."""
        if not self.is_host(target):
            yield f"support for heads in {_architecture(target)}"
        if not shape:
            if target.get("model_type") not in self.mtp_types:
                yield f"the MTP layers of the model_type {target.get('model_type')}"
            return
        needs = {flag: flag for flag in ("norm_output", "norm_before_fc", "fc_norm") if getattr(shape, flag)}
        if shape.method == "dflash":
            needs["dflash"] = "DFlash"
            if any(shape.windows) and not shape.sliding_window_non_causal and "dflash" in self.features:
                needs["dflash_windows"] = "sliding_window in DFlash"
        else:
            needs |= {"further_layers": "EAGLE-3 with several layers"} if shape.layers > 1 else {}
            if not settings.fits_target_cache:
                needs["own_cache"] = "a KV cache of another shape than the target's"
        yield from (phrase for feature, phrase in needs.items() if feature not in self.features)

    def is_host(self, target: Mapping[str, Any]) -> bool:
        return _architecture(target) in self.hosts


def _classes(*names: str) -> frozenset[str]:
    return frozenset(f"{name}ForCausalLM" for name in names)


_HOSTS = _classes(
    "DeciLM", "DeepseekV3", "DeepseekV32", "Glm4Moe", "GptOss", "Llama", "Qwen3", "Qwen3Moe", "SeedOss", "ExaoneMoE"
)
_OTHERS = _classes(
    *("Exaone4", "Gemma3", "HunYuanDenseV1", "HunYuanMoEV1", "MiniMaxM2", "Mistral", "MistralLarge3", "Mixtral"),
    *("Nemotron", "NemotronH", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3Next", "Starcoder2"),
)
# These two releases are assumed where TensorRT-LLM's source is not there to read.
TARGETED = Release(
    "1.2.1",
    _HOSTS | _OTHERS,
    _HOSTS,
    frozenset({"deepseek_v3", "deepseek_v32", "glm4_moe", "exaone_moe"}),
    frozenset({"norm_output", "further_layers"}),
)
NEWEST = replace(TARGETED, version="1.4", features=frozenset(_MARKS) - {"frozen_seed"})


def installed_release() -> Release:
    package = metadata.distribution("tensorrt_llm")
    known = TARGETED if package.version.startswith("1.2.") else NEWEST
    found = read_release(package.version, Path(str(package.locate_file("tensorrt_llm"))))
    return found if found.architectures else replace(known, version=package.version)


@cache  # One check asks several times, and this reads the source of every model.
def read_release(version: str, package: Path) -> Release:
    def text(path: Path) -> str:
        return path.read_text(errors="replace") if path.is_file() else ""

    models = "".join(text(file) for file in (package / "_torch/models").rglob("*.py"))
    bases = dict(re.findall(r"^class (\w+)\(\s*(\w+)", models, re.MULTILINE))
    registered = re.findall(r"""@register_auto_model\(\s*["'](\w+)(?=(?s:.*?)\nclass (\w+))""", models)
    source = "".join(text(package / name) for name in (*_HEAD_FILES, *_OTHER_FILES))
    mtp = source.partition("class MTPForCausalLM(")[2].partition("\nclass ")[0]
    return Release(
        version,
        frozenset(name for name, _ in registered),
        frozenset(name for name, kind in registered if _HOST in _ancestors(kind, bases)),
        frozenset(name for case in re.findall(r"case ([^:]+):", mtp) for name in re.findall(r'"(\w+)"', case)),
        frozenset(feature for feature, mark in _MARKS.items() if re.search(mark, source)),
    )


def _ancestors(name: str, bases: Mapping[str, str]) -> list[str]:
    found = [name]
    while found[-1] in bases and bases[found[-1]] not in found:
        found.append(bases[found[-1]])
    return found


def _architecture(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or [config.get("model_type")])[0])
