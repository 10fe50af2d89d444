"""Which heads vLLM computes as they were trained. It loads most others too, but their drafts are then just wrong."""

from collections.abc import Iterator

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD, HeadShape, tensor_name
from specserve.runtime.api.weight_names import unwrapped
from specserve.runtime.backends.vllm import VllmHeadSettings

from ...models.architecture import rope_parameters
from ...models.features import Refusal
from ...models.heads import HeadPlan
from ...models.heads.family_heads import FamilyHead
from ...models.plan import ModelPlan, Plan
from . import catalog

# The model types whose decoder has supports_aux_hidden_states_over_pp.
_TAPS_ACROSS_STAGES = (
    *("llama", "qwen2", "qwen2_moe", "phi3"),  # vLLM runs these through transformers.
    *("mistral", "ministral3", "mistral_large_4", "llama4_text", "qwen3", "qwen3_vl_text", "qwen3_vl_moe_text"),
    *("gpt_oss", "gemma4_text", "gemma4_unified_text", "deepseek_v4", "kimi_k3", "minimax_m3_text", "lfm3"),
)
_WITH_DSPARK_INSIDE = ("deepseek_v4", "deepseek_v41", "inkling2", "inkling2_loop", "mistral_large_4")
_ONE_STAGE = "Set target.pipeline_parallel to 1, and raise tensor_parallel instead."


def settings_for_head(head: HeadPlan, plan: Plan) -> VllmHeadSettings:
    """vLLM makes a block as long as the draft, so a longer draft would have rows that the head was never trained on."""
    length = plan.recipe.speculation.max_draft_tokens
    if not (head.has_files or head.block_tokens) and length > head.layers > 1:
        return VllmHeadSettings(length - length % head.layers)  # It runs several MTP layers only in whole turns.
    return VllmHeadSettings(head.block_tokens)


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    head, target = plan.head, plan.target
    assert head
    if head.method != "mtp":
        yield from _without_taps(target)
    if head.shape:
        yield from _unimplemented(head, head.shape, target)
    elif head.family:
        yield from _family_refusals(head, head.family, target)
    elif head.method == "dspark" and _model_types(target).isdisjoint(_WITH_DSPARK_INSIDE):
        yield Refusal(f"is inside a {target.checkpoint.architecture}, from which vLLM does not load DSpark stages")


def _model_types(target: ModelPlan) -> set[str]:
    return {str(config.get("model_type")) for config in (target.checkpoint.config, target.checkpoint.text_config)}


def _without_taps(target: ModelPlan) -> Iterator[Refusal]:
    architecture = target.checkpoint.architecture
    if architecture in catalog.architectures() and not catalog.has(target.checkpoint, "taps"):
        yield Refusal(f"reads the target's inner layers, which vLLM's {architecture} does not give out")
    elif target.spec.pipeline_parallel > 1 and _model_types(target).isdisjoint(_TAPS_ACROSS_STAGES):
        reason = f"reads the target's inner layers, which vLLM is not known to pass between stages of a {architecture}"
        yield Refusal(reason, _ONE_STAGE)


def _unimplemented(head: HeadPlan, shape: HeadShape, target: ModelPlan) -> Iterator[Refusal]:
    assert head.config
    for feature in _features(head, shape, target):
        yield Refusal(f"has {feature}, which vLLM does not implement")
    rope = rope_parameters(head.config.layers)
    # For any other kind of RoPE, vLLM extends the head's table to the target's length.
    if rope["rope_type"] == "yarn":
        reach = int(rope["original_max_position_embeddings"] * rope["factor"])
        if reach < target.max_seq_len:
            reason = f"has YaRN scaling that ends at {reach} tokens, and vLLM cannot go on without its head"
            yield Refusal(reason, f"Set limits.max_seq_len to {reach} or less.")
    # A pickle's tensors cannot be renamed or dropped without torch, and vLLM fails on the d2t of a whole vocabulary.
    is_trimmed = shape.draft_vocab_size < shape.vocab_size
    if head.is_pickled and not (shape.method == "eagle3" and shape.layers == 1 and is_trimmed):
        yield Refusal("is a pickle, which may hold tensors that vLLM cannot place", "Save it as safetensors.")
    if shape.method == "dspark" and "qwen3_omni_moe" in _model_types(target):
        yield Refusal("is for a Qwen3-Omni, whose DSpark heads vLLM loads only in a layout of their own")


def _features(head: HeadPlan, shape: HeadShape, target: ModelPlan) -> Iterator[str]:
    if shape.activation != "silu":
        yield f"hidden_act = {shape.activation}"
    if shape.method == "eagle3" and shape.qk_norm and (shape.attention_bias or shape.mlp_bias):
        yield "biases in layers that have q_norm and k_norm"
    stored = {tensor_name(name) for name in head.checkpoint.tensor_shapes}
    if stored and LM_HEAD not in stored and shape.draft_vocab_size < shape.vocab_size:
        yield "a trimmed vocabulary without an lm_head of its own"
    # Gemma multiplies its embeddings by a factor. vLLM lends Gemma 4's to a head without it, and the others' with it.
    model_type = str(target.checkpoint.text_config.get("model_type"))
    borrows_gemmas = shape.block_size and stored and EMBEDDINGS not in stored and "gemma" in model_type
    if borrows_gemmas and shape.scales_embeddings == model_type.startswith("gemma4"):
        yield f"the target's embeddings {'with' if shape.scales_embeddings else 'without'} Gemma's factor"


def _family_refusals(head: HeadPlan, family: FamilyHead, target: ModelPlan) -> Iterator[Refusal]:
    if family.heads % (ranks := target.spec.ranks):
        reason = f"has {family.heads} attention heads, which {ranks} ranks do not split evenly"
        yield Refusal(reason, "Choose another target.tensor_parallel.")
    if family.architecture == "Gemma4DSparkModel" and not target.checkpoint.config.get("vision_config"):
        # vLLM numbers this head's layers from 0, under the prefix that a model without towers has too.
        yield Refusal("has layers whose names in vLLM are those of a text-only target", "Name the multimodal target.")
    if wrapped := next((name for name in head.checkpoint.tensor_shapes if unwrapped(name) != name), None):
        yield Refusal(f"has a wrapper's prefix on its tensors, as in {wrapped!r}", "Save it without the wrapper.")
    if head.method == "mtp" and target.spec.pipeline_parallel > 1:
        yield Refusal("is an assistant, which vLLM does not load beside a target in several stages", _ONE_STAGE)
