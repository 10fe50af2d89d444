"""Which checkpoints and heads TensorRT-LLM's LLM API loads, and computes as their configs say."""

from collections.abc import Iterator
from contextlib import suppress

from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.api.heads import HeadShape
from specserve.runtime.backends.llmapi import HeadSettings, has_llm_api
from specserve.runtime.backends.llmapi.releases import NEWEST, TARGETED, Release, installed_release

from ...errors import Finding, RecipeError
from ...models.architecture import family_of, rope_parameters, unsupported_rope
from ...models.checkpoint.quantization import StoredQuantization
from ...models.config import GEMMAS
from ...models.features import Refusal, unfit_for_speculation, unusual_keys
from ...models.heads import HeadPlan
from ...models.plan import ModelPlan, Plan
from ...models.sizes import sizes_of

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


def release_here() -> Release | None:
    return installed_release() if has_llm_api(tensorrt_llm_version() or "") else None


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


def settings_for_head(head: HeadPlan, plan: Plan) -> HeadSettings:
    if not (shape := head.shape):
        # One MTP layer is run again for each token, but several draft one token each.
        return HeadSettings(longest_draft=head.layers if head.layers > 1 else None)
    target = sizes_of(plan.target.checkpoint)
    same_rows = not target.latent_size and (shape.kv_heads, shape.head_size) == (target.kv_heads, target.head_size)
    # 1.2 adds a layer to the target's cache for each drafted token, however many the head has.
    fits = same_rows and shape.layers <= plan.recipe.speculation.max_draft_tokens
    return HeadSettings(shape.block_tokens, fits)


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    """The LLM API loads most other heads too, but their drafts are then just wrong.

    Where no release is installed, only what every release lacks is refused.
    """
    head = plan.head
    assert head
    if head.shape:
        yield from _unimplemented_in_head(head, head.shape, plan)
    release = release_here() or NEWEST
    for need in _lacking(release, head, plan):
        later = "A later release has it." if need not in _lacking(NEWEST, head, plan) else ""
        yield Refusal(f"needs {need}, which TensorRT-LLM {release.version} lacks", later)


def check_head(plan: Plan) -> Iterator[Finding]:
    if not (head := plan.head):
        return
    if not release_here() and not list(head_refusals(plan)) and (needs := _lacking(TARGETED, head, plan)):
        message = (
            f"The {head.label} needs {' and '.join(needs)}, "
            f"which TensorRT-LLM {TARGETED.version}, the release in the default image, lacks."
        )
        yield Finding("warning", message, "Serve it with a later release, or use `backend: torch`.")
    if not head.has_files and head.layers > 1 and (most := plan.recipe.speculation.max_draft_tokens) > head.layers:
        yield Finding("note", f"speculation.max_draft_tokens is {most}, but the {head.label} drafts {head.layers}.")


def _lacking(release: Release, head: HeadPlan, plan: Plan) -> list[str]:
    return list(release.lacks(head.shape, settings_for_head(head, plan), plan.target.checkpoint.config))


def _unimplemented_in_head(head: HeadPlan, shape: HeadShape, plan: Plan) -> Iterator[Refusal]:
    def refusal(feature: str, fix: str = "") -> Refusal:
        return Refusal(f"has {feature}, which the LLM API does not implement", fix)

    if 0 in shape.taps:
        yield refusal("a tap on the target's embeddings (layer 0)")
    if shape.activation != "silu":
        yield refusal(f"hidden_act = {shape.activation}")
    yield from map(refusal, _dflash_features(head, shape) if head.method == "dflash" else _eagle_features(head, shape))
    window = min(filter(None, shape.windows), default=plan.target.max_seq_len)
    if window < plan.target.max_seq_len and (head.method != "dflash" or shape.sliding_window_non_causal):
        feature = "sliding_window_non_causal" if shape.sliding_window_non_causal else f"sliding_window = {window}"
        yield refusal(feature, f"With a limits.max_seq_len of {window} or less, the window makes no difference.")
    with suppress(RecipeError):  # Missing weights are reported on their own.
        is_pickled = head.checkpoint.weight_files[0].endswith(".bin")
        if is_pickled and head.method == "eagle3" and (head.layout == "speculators" or shape.layers > 1):
            yield Refusal("is a pickle whose tensors the LLM API needs under other names", "Save it as safetensors.")


def _eagle_features(head: HeadPlan, shape: HeadShape) -> Iterator[str]:
    if shape.norm_before_residual:
        yield "norm_before_residual"
    if shape.qk_norm:
        yield "q_norm and k_norm (layers of the model_type qwen3)"
    if len(shape.taps) == 1 or len(shape.taps) * shape.target_hidden_size == shape.hidden_size:
        yield "an fc for one tap, or one that keeps the width"  # Upstream takes that width to mean that fc has run.
    takes_targets_embeddings = shape.hidden_size == shape.target_hidden_size
    if takes_targets_embeddings and head.checkpoint.read_json("config.json").get("embed_requires_grad"):
        yield "trained embeddings (embed_requires_grad)"


def _dflash_features(head: HeadPlan, shape: HeadShape) -> Iterator[str]:
    assert head.config
    if shape.sample_from_anchor:
        yield "sample_from_anchor"
    if shape.draft_vocab_size < shape.vocab_size:
        yield f"a vocabulary of its own (draft_vocab_size = {shape.draft_vocab_size})"
    if shape.hidden_size != shape.target_hidden_size:
        yield f"another width than its target (target_hidden_size = {shape.target_hidden_size})"
    # Its layers become those of upstream's Qwen3, which always run unscaled.
    yield from unsupported_rope(rope_parameters(head.config.layers), ("default",))
