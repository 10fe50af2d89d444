"""Which checkpoints and heads TensorRT-LLM's LLM API loads, and computes as their configs say."""

from collections.abc import Iterator

from specserve.runtime.backends.llmapi.releases import TARGETED

from ...models.architecture import family_of, rope_parameters
from ...models.checkpoint.quantization import StoredQuantization
from ...models.families import GEMMAS
from ...models.features import Refusal, unusual_keys
from ...models.fitness import unfit_for_speculation
from ...models.plan import ModelPlan
from ...models.rope import unsupported_rope
from .heads import head_refusals, release_here

__all__ = ["head_refusals", "refusals"]

_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "fp8_pb_wo", "NVFP4", "W4A16_AWQ", "W4A8_AWQ"),
    *("W8A16", "W4A16", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "W4A16_MXFP4", "MIXED_PRECISION"),
)
_BLOCK = [128, 128]
_ROPE_SCALINGS = ("linear", "llama3", "yarn")
# These models' attention looks up YaRN's settings wrongly, and so always runs unscaled.
_NO_ROPE_SCALING = ("qwen", "glm4_moe")
_IGNORED_KEYS = ("mlp_only_layers", "decoder_sparse_step")
_IGNORED_GEMMA_KEYS = ("hidden_activation", "final_logit_softcapping", "use_bidirectional_attention")
_NORMALIZES_EXPERTS = {"qwen2_moe": False, "qwen3_moe": True}  # whatever norm_topk_prob says


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint = model.checkpoint
    release = release_here() or TARGETED
    if unfit := list(unfit_for_speculation(model)):
        yield from unfit
    elif "vision_config" in checkpoint.config or checkpoint.architecture.endswith("ForConditionalGeneration"):
        yield Refusal("is multimodal, and the LLM API would want its image processor too")
    elif checkpoint.architecture not in release.architectures:
        yield Refusal(
            f"is a {checkpoint.architecture}, which the LLM API lacks in TensorRT-LLM {release.version}",
            "If a later release has it, run this command where that release is installed.",
        )
    else:
        for feature in _ignored_features(model):
            yield Refusal(f"has {feature}, which the LLM API does not implement")
    if (stored := checkpoint.quantization) and not _loads(stored):
        yield Refusal(
            f"is quantized by {stored.label}, which the LLM API does not load",
            "It loads Model Optimizer's exports, MXFP4, and FP8 with a scale for each channel or block of 128.",
        )


def _ignored_features(model: ModelPlan) -> Iterator[str]:
    config = model.checkpoint.config
    rope, family = rope_parameters(config), family_of(config)
    if str(config.get("model_type")).startswith(_NO_ROPE_SCALING):
        yield from unsupported_rope(rope, ("default",))
    elif family:
        yield from unsupported_rope(rope, ("default", *(("longrope",) if family == "phi3" else _ROPE_SCALINGS)))
    if family is None:
        return  # We do not know this family's keys, so we trust the class that upstream wrote for it.
    yield from unusual_keys(config, (*_IGNORED_KEYS, *(_IGNORED_GEMMA_KEYS if family in GEMMAS else ("hidden_act",))))
    if family in GEMMAS and config.get("attention_bias"):
        yield "attention_bias"
    normalized = bool(config.get("norm_topk_prob"))
    if family in _NORMALIZES_EXPERTS and normalized != _NORMALIZES_EXPERTS[family]:
        yield f"norm_topk_prob = {normalized}"


def _loads(stored: StoredQuantization) -> bool:
    if stored.algorithm:
        return stored.algorithm in _MODELOPT_ALGORITHMS
    if stored.method == "fp8":
        return stored.settings.get("weight_block_size") == _BLOCK
    if stored.method == "compressed-tensors":
        # It reads only the first group, and takes any 8 bits for floats.
        if list(stored.groups) != ["group_0"] or stored.name != "fp8":
            return False
        inputs = stored.groups["group_0"].get("input_activations") or {}
        scaling = stored.weights.get("strategy"), inputs.get("strategy")
        return scaling == ("channel", "token") or (
            scaling == ("block", "group") and inputs.get("group_size") == _BLOCK[0]
        )
    return stored.method == "mxfp4"
