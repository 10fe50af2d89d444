"""Which heads the LLM API computes as they were trained. It loads most others too, but their drafts are then wrong."""

from collections.abc import Iterator

from specserve.runtime.api.heads import HeadShape
from specserve.runtime.backends.llmapi import HeadSettings

from ...models.architecture import rope_parameters, unsupported_rope
from ...models.features import Refusal
from ...models.heads import HeadPlan
from ...models.plan import Plan
from ...models.sizes import sizes_of


def settings_for_head(head: HeadPlan, plan: Plan) -> HeadSettings:
    if not (shape := head.shape):
        # One MTP layer is run again for each token, as an assistant is, but several draft one token each.
        is_chain = head.method == "mtp" and not head.has_files and head.layers > 1
        return HeadSettings(longest_draft=head.layers if is_chain else head.block_tokens)
    target = sizes_of(plan.target.checkpoint)
    same_rows = not target.latent_size and (shape.kv_heads, shape.head_size) == (target.kv_heads, target.head_size)
    # 1.2 adds a layer to the target's cache for each drafted token, however many the head has.
    fits = same_rows and shape.layers <= plan.recipe.speculation.max_draft_tokens
    return HeadSettings(shape.block_tokens, fits)


def unimplemented_in_head(head: HeadPlan, plan: Plan) -> Iterator[Refusal]:
    if head.shape:
        yield from _unimplemented_in_shape(head, head.shape, plan)
    elif head.family and head.method == "dspark":
        yield Refusal(
            f"is a {head.family.architecture}, and the llmapi backend takes DSpark heads only of Qwen3 layers"
        )
    elif head.family and head.checkpoint.read_json("config.json").get("auto_map"):
        yield Refusal("has Python code of its own (auto_map), which the LLM API would run unasked", "Remove that key.")


def _unimplemented_in_shape(head: HeadPlan, shape: HeadShape, plan: Plan) -> Iterator[Refusal]:
    def refusal(feature: str, fix: str = "") -> Refusal:
        return Refusal(f"has {feature}, which the LLM API does not implement", fix)

    if 0 in shape.taps:
        yield refusal("a tap on the target's embeddings (layer 0)")
    if shape.activation != "silu":
        yield refusal(f"hidden_act = {shape.activation}")
    yield from map(refusal, _eagle_features(head, shape) if head.method == "eagle3" else _block_features(head, shape))
    window = min(filter(None, shape.windows), default=plan.target.max_seq_len)
    if window < plan.target.max_seq_len and (head.method == "eagle3" or shape.sliding_window_non_causal):
        feature = "sliding_window_non_causal" if shape.sliding_window_non_causal else f"sliding_window = {window}"
        yield refusal(feature, f"With a limits.max_seq_len of {window} or less, the window makes no difference.")
    if head.is_pickled and head.method == "eagle3" and (head.layout == "speculators" or shape.layers > 1):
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


def _block_features(head: HeadPlan, shape: HeadShape) -> Iterator[str]:
    assert head.config
    if shape.sample_from_anchor != (head.method == "dspark"):  # Upstream has one layout of the block for each.
        yield f"sample_from_anchor = {str(shape.sample_from_anchor).lower()}"
    variants = {
        "causal = true": shape.causal_block,
        "is_neox_style = false": shape.interleaved_rope,
        "attention_sink_bias": shape.attention_sinks,
    }
    yield from (feature for feature, has in variants.items() if has)
    if shape.draft_vocab_size < shape.vocab_size:
        yield f"a vocabulary of its own (draft_vocab_size = {shape.draft_vocab_size})"
    if shape.hidden_size != shape.target_hidden_size:
        yield f"another width than its target (target_hidden_size = {shape.target_hidden_size})"
    # Its layers become those of upstream's Qwen3, which always run unscaled.
    yield from unsupported_rope(rope_parameters(head.config.layers), ("default",))
