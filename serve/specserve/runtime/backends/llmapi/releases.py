"""What a release of TensorRT-LLM can run. That is read from its source, because importing it needs a GPU."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ...api.heads import HEAD_NAMES, HeadEntry, HeadShape
from . import HeadSettings

_HOST = "SpecDecOneEngineForCausalLM"
_ASSISTANT = "Gemma4AssistantForCausalLM"
# Upstream documents no other drafter for these, which on most GPUs cannot use its own attention kernels.
_ASSISTED = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

_HEADS = ("_torch/models/modeling_speculative.py", "_torch/models/modeling_dflash.py")
_DSPARK, _MISTRAL = "_torch/models/modeling_dspark.py", "_torch/models/modeling_mistral.py"
_INTERFACE, _ARGUMENTS = "_torch/speculative/interface.py", "llmapi/llm_args.py"
_ROLLBACK = r"\.update_mamba_states\("
_ONLY_FOR_MTP = r"if self\.is_mtp_eagle:\s+if self\._is_mamba"  # EAGLE-3 and MTP share a worker.
_LATER_ARGUMENTS = (
    *("disable_mm_encoder", "enable_low_latency_host_dispatch", "prefill_cuda_graph_backend"),
    *("prefill_capture_num_tokens", "mamba_state_config", "disk_cache_size", "disk_cache_path"),
)
# Upstream skips a config key that it does not know, so a feature counts only if its pattern is in one of its files.
_MARKS = {
    "dflash": (r"class DFlashDecodingConfig\(", _ARGUMENTS),
    "dspark": (r"class GQADSparkForCausalLM\(", _DSPARK),
    "built_in_dspark": (r"class DSparkDecodingConfig\(", _ARGUMENTS),
    "dflash_windows": (r"get_layer_attention_window\(", *_HEADS),
    "norm_output": (r'"return_hidden_post_norm"', *_HEADS),
    "norm_before_fc": (r'"norm_before_fc"', *_HEADS),
    "fc_norm": (r'"fc_norm"', *_HEADS),
    "further_layers": (r'"next_layer_regular"', *_HEADS),
    "own_cache": (r"use_separate_draft_kv_cache", *_HEADS, _INTERFACE),
    "draft_in_target": (r"DRAFT_TARGET_ONE_MODEL", _INTERFACE),
    "frozen_seed": (r"self\.seed = 0\b", _INTERFACE),  # A CUDA graph replays a Python integer as it was captured.
    "ministral3": (r"RotaryScalingType\.yarn", _MISTRAL),
    "query_scaling": (r"llama_4_scaling", _MISTRAL),
    # A drafter's own worker must restore a recurrent state. If it does not, rejected tokens silently stay in it.
    "model_rollback": (_ROLLBACK, "_torch/speculative/draft_target.py"),
    "lookup_rollback": (_ROLLBACK, "_torch/speculative/sa_worker.py"),
    "dflash_rollback": (_ROLLBACK, "_torch/speculative/dflash.py"),
    "dspark_rollback": (_ROLLBACK, "_torch/speculative/dflash.py"),
    "eagle3_rollback": (rf"(?s)\A(?!.*{_ONLY_FOR_MTP}).*{_ROLLBACK}", "_torch/speculative/eagle3.py"),
    **{name: (rf"(?m)^    {name}:", _ARGUMENTS) for name in _LATER_ARGUMENTS},
}


@dataclass(frozen=True)
class Model:
    """A checkpoint, as far as a release's support for it goes."""

    config: Mapping[str, Any]
    is_recurrent: bool = False

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type")])[0])

    @property
    def decoder_type(self) -> str:
        return str((self.config.get("text_config") or self.config).get("model_type"))

    @property
    def is_multimodal(self) -> bool:
        return "vision_config" in self.config or self.architecture.endswith("ForConditionalGeneration")


@dataclass(frozen=True)
class Release:
    """Each `lacks_` method names what something needs and this release does not have."""

    version: str
    architectures: frozenset[str]
    hosts: frozenset[str]  # the architectures that can run a head, or the suffix automaton, inside themselves
    mtp_types: frozenset[str]  # the values of model_type whose MTP layers it has
    features: frozenset[str]  # keys of _MARKS

    def lacks_for_model(self, model: Model) -> Iterator[str]:
        # Upstream's multimodal class builds a dense Mistral, whatever the config says that its decoder is.
        mistrals = {"mistral"} | self.features & {"ministral3"}
        if model.architecture not in self.architectures:
            yield model.architecture
        elif model.architecture == "Mistral3ForConditionalGeneration" and model.decoder_type not in mistrals:
            yield f"{model.architecture} with a decoder of the model_type {model.decoder_type}"

    def lacks_for_draft(self, target: Model) -> Iterator[str]:
        if "draft_in_target" in self.features and not self.is_host(target):
            yield f"support for draft models in {target.architecture}"
        yield from self._lacks_rollback("model", target)

    def lacks_for_head(self, head: HeadEntry, settings: HeadSettings, target: Model) -> Iterator[str]:
        if head.method == "mtp" and head.path:
            if _ASSISTANT not in self.architectures or target.architecture not in _ASSISTED:
                yield f"support for assistants in {target.architecture}"
            return
        if not self.is_host(target):
            yield f"support for heads in {target.architecture}"
        if head.method == "mtp":  # Where upstream has a recurrent model's MTP layers, it also restores the state.
            if target.decoder_type not in self.mtp_types:
                yield f"the MTP layers of the model_type {target.decoder_type}"
            return
        if not head.path and not target.decoder_type.startswith("deepseek_v4"):
            yield f"the DSpark stages of the model_type {target.decoder_type}"
        needs = self._needs(head.shape, settings) if head.shape else {"built_in_dspark": "DSpark"}
        yield from (lacking := [phrase for feature, phrase in needs.items() if feature not in self.features])
        if not lacking:
            yield from self._lacks_rollback(head.method, target)

    def lacks_for_arguments(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        for name, value in arguments.items():
            if name in _LATER_ARGUMENTS and name not in self.features:
                yield name
            elif isinstance(value, dict):
                yield from self.lacks_for_arguments(value)

    def is_host(self, target: Model) -> bool:
        return target.architecture in self.hosts and target.architecture not in _ASSISTED

    def has_lookup_for(self, target: Model) -> bool:
        """The n-gram drafter works outside the model, so only the suffix automaton can restore a recurrent state."""
        return not target.is_recurrent or (self.is_host(target) and "lookup_rollback" in self.features)

    def _needs(self, shape: HeadShape, settings: HeadSettings) -> dict[str, str]:
        needs = {flag: flag for flag in ("norm_output", "norm_before_fc", "fc_norm") if getattr(shape, flag)}
        if shape.method == "eagle3":
            needs |= {"further_layers": "EAGLE-3 with several layers"} if shape.layers > 1 else {}
            if not settings.fits_target_cache:
                needs["own_cache"] = "a KV cache of another shape than the target's"
        else:
            needs[shape.method] = name = HEAD_NAMES[shape.method]
            if any(shape.windows) and not shape.sliding_window_non_causal and shape.method in self.features:
                needs["dflash_windows"] = f"sliding_window in {name}"
        return needs

    def _lacks_rollback(self, method: str, target: Model) -> Iterator[str]:
        if target.is_recurrent and f"{method}_rollback" not in self.features:
            yield "a way to take its rejected tokens out of the target's recurrent state"


def _classes(text: str, multimodal: str = "") -> frozenset[str]:
    return frozenset(
        [f"{name}ForCausalLM" for name in text.split()]
        + [f"{name}ForConditionalGeneration" for name in multimodal.split()]
    )


# These two releases are assumed where TensorRT-LLM's source is not there to read.
_HOSTS = _classes(
    "DeciLM DeepseekV3 DeepseekV32 ExaoneMoE Glm4Moe GptOss Llama MistralLarge3 Qwen3 Qwen3Moe Qwen3Next SeedOss",
    "Llama4",
)
_OTHERS = _classes(
    "Exaone4 Gemma3 HunYuanDenseV1 HunYuanMoEV1 MiniMaxM2 Mistral Mixtral Nemotron NemotronH Phi3 Qwen2 Qwen2Moe "
    "Starcoder2",
    "Gemma3 LlavaNext Mistral3 Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe",
)
TARGETED = Release(
    "1.2.1",
    _HOSTS | _OTHERS,
    _HOSTS,
    frozenset({"deepseek_v3", "deepseek_v32", "glm4_moe", "exaone_moe"}),
    frozenset({"norm_output", "further_layers"}),
)
_LATER_HOSTS = _classes(
    "DeepseekV4 Gemma4 GlmMoeDsa KimiLinear MiniMaxM3Sparse NemotronH NemotronHPuzzle Qwen3_5 Qwen3_5Moe Qwen4Exp "
    "Step3p5",
    "Gemma4 Glm5Next KimiK3 MiniMaxM3Sparse Qwen3_5 Qwen3_5Moe Qwen4Exp Step3p7",
)
_LATER_OTHERS = _classes("Afmoe Cohere2 Gemma4Assistant Laguna", "Exaone4_5_ Gemma4Unified KimiK25 MiniCPMV4_6")
_LATER_MTP_TYPES = (
    *("deepseek_v4", "glm_moe_dsa", "glm5_next", "glm5_next_text", "nemotron_h", "nemotron_h_puzzle", "qwen3_next"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text", "step3p5", "step3p7"),
)
NEWEST = Release(
    "1.4.0rc1",
    TARGETED.architectures | _LATER_HOSTS | _LATER_OTHERS,
    _HOSTS | _LATER_HOSTS,
    TARGETED.mtp_types.union(_LATER_MTP_TYPES),
    frozenset(_MARKS) - {"frozen_seed", "query_scaling", "model_rollback"},
)


def installed_release() -> Release:
    package = metadata.distribution("tensorrt_llm")
    known = TARGETED if package.version.startswith("1.2.") else NEWEST
    found = read_release(package.version, Path(str(package.locate_file("tensorrt_llm"))))
    return found if found.architectures else replace(known, version=package.version)


@cache  # One check asks several times, and this reads the source of every model.
def read_release(version: str, package: Path) -> Release:
    @cache
    def text(name: str | Path) -> str:
        return (package / name).read_text(errors="replace") if (package / name).is_file() else ""

    models = "\n".join(text(file) for file in (package / "_torch/models").rglob("*.py"))
    registered = re.findall(r"""@register_auto_model\(\s*["'](\w+)(?=(?s:.*?)\nclass (\w+))""", models)
    hosting = _hosting_classes(models)
    hosting |= {name for name, kind in registered if kind in hosting}
    mtp = text(_HEADS[0]).partition("class MTPForCausalLM(")[2].partition("\nclass ")[0]
    return Release(
        version,
        frozenset(name for name, _ in registered),
        frozenset(name for name, kind in registered if kind in hosting or _decoder_class(name) in hosting),
        frozenset(name for case in re.findall(r"case ([^:]+):", mtp) for name in re.findall(r'"(\w+)"', case)),
        frozenset(name for name, (mark, *files) in _MARKS.items() if any(re.search(mark, text(f)) for f in files)),
    )


def _hosting_classes(source: str) -> set[str]:
    """The classes that descend from upstream's base for speculation, through any of their bases."""
    classes = re.findall(r"^class (\w+)\(([^)]*)\)", source, re.MULTILINE)
    bases = [(name, set(re.findall(r"\w+", re.sub(r"\[[^\]]*\]", "", listed)))) for name, listed in classes]
    found = {_HOST}
    while heirs := {name for name, own in bases if own & found} - found:
        found |= heirs
    return found


def _decoder_class(architecture: str) -> str:
    """A multimodal class hands speculation on to the decoder that it holds, which is usually named after it."""
    return architecture.replace("ForConditionalGeneration", "ForCausalLM").replace("KimiK3", "KimiLinear")
