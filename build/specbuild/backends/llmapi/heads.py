"""Which heads the LLM API computes as they were trained. It loads most others too, and their drafts are just wrong."""

from collections.abc import Iterator
from contextlib import suppress

from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.api.heads import HeadShape
from specserve.runtime.backends.llmapi import HeadSettings, has_llm_api
from specserve.runtime.backends.llmapi.releases import NEWEST, TARGETED, Release, installed_release

from ...errors import Finding, RecipeError
from ...models.architecture import rope_parameters
from ...models.features import Refusal
from ...models.heads import HeadPlan
from ...models.plan import Plan
from ...models.rope import unsupported_rope
from ...models.sizes import sizes_of


def release_here() -> Release | None:
    return installed_release() if has_llm_api(tensorrt_llm_version() or "") else None


def settings_of(head: HeadPlan, plan: Plan) -> HeadSettings:
    if not (shape := head.shape):
        # One MTP layer is run again for each token, but several draft one token each.
        return HeadSettings(longest_draft=head.layers if head.layers > 1 else None)
    target = sizes_of(plan.target.checkpoint)
    same_rows = not target.latent_size and (shape.kv_heads, shape.head_size) == (target.kv_heads, target.head_size)
    # 1.2 adds a layer to the target's cache for each drafted token, however many the head has.
    fits = same_rows and shape.layers <= plan.recipe.speculation.max_draft_tokens
    return HeadSettings(shape.block_tokens, fits)


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    """Where no release is installed, only what every release lacks is refused."""
    head = plan.head
    assert head
    if head.shape:
        yield from _unimplemented(head, head.shape, plan)
    release = release_here() or NEWEST
    for need in _lacking(release, head, plan):
        later = "A later release has it." if need not in _lacking(NEWEST, head, plan) else ""
        yield Refusal(f"needs {need}, which TensorRT-LLM {release.version} lacks", later)


def check_head(plan: Plan, ranks: int) -> Iterator[Finding]:
    if not (head := plan.head):
        return
    if head.max_seq_len < plan.target.max_seq_len:
        message = f"draft.max_seq_len is {head.max_seq_len}, and the llmapi backend cannot go on without its head."
        yield Finding("error", message, "Remove it.")
    if (shape := head.shape) and (shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads)):
        message = (
            f"The {head.label} runs on {ranks} ranks, "
            f"which do not split its {shape.heads} heads and {shape.kv_heads} KV heads evenly."
        )
        yield Finding("error", message, "Choose another target.tensor_parallel.")
    if not release_here() and not list(head_refusals(plan)) and (needs := _lacking(TARGETED, head, plan)):
        message = (
            f"The {head.label} needs {' and '.join(needs)}, "
            f"which TensorRT-LLM {TARGETED.version}, the release in the default image, lacks."
        )
        yield Finding("warning", message, "Serve it with a later release, or use `backend: torch`.")
    if not shape and head.layers > 1 and (most := plan.recipe.speculation.max_draft_tokens) > head.layers:
        yield Finding("note", f"speculation.max_draft_tokens is {most}, but the {head.label} drafts {head.layers}.")


def _lacking(release: Release, head: HeadPlan, plan: Plan) -> list[str]:
    return list(release.lacks(head.shape, settings_of(head, plan), plan.target.checkpoint.config))


def _unimplemented(head: HeadPlan, shape: HeadShape, plan: Plan) -> Iterator[Refusal]:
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
