"""Which checkpoints and drafters TensorRT-LLM's LLM API loads, and computes as their configs say.

The installed release decides. Where there is none, it is the default image's if that runs the whole recipe, and
otherwise the newest known one, with a warning.
"""

from collections.abc import Iterator

from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.backends.llmapi import has_llm_api
from specserve.runtime.backends.llmapi.releases import NEWEST, TARGETED, Model, Release, installed_release

from ...errors import Finding
from ...models.architecture import family_of, rope_parameters, unsupported_rope
from ...models.checkpoint.quantization import StoredQuantization
from ...models.config import GEMMAS
from ...models.features import Refusal, not_a_decoder, recurrent_state, unusual_keys
from ...models.plan import ModelPlan, Plan
from .head_support import settings_for_head, unimplemented_in_head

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
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def release_here() -> Release | None:
    return installed_release() if has_llm_api(tensorrt_llm_version() or "") else None


def assumed_release(plan: Plan) -> Release:
    return release_here() or (NEWEST if any(_needs(plan, TARGETED)) else TARGETED)


def described(model: ModelPlan) -> Model:
    return Model(model.checkpoint.config, bool(recurrent_state(model.checkpoint.text_config)))


def refusals(model: ModelPlan, release: Release | None = None) -> Iterator[Refusal]:
    checkpoint, kind = model.checkpoint, described(model)
    release = release or release_here() or NEWEST  # It has every architecture that the default image's has.
    if unfit := list(not_a_decoder(model)):
        yield from unfit
    elif lacking := next(release.lacks_for_model(kind), None):
        fix = "If a later release has it, run this command where that release is installed."
        known = not any(NEWEST.lacks_for_model(kind)) and release.version.startswith(("1.2", "1.3"))
        yield Refusal(
            f"is a {lacking}, which the LLM API lacks in TensorRT-LLM {release.version}",
            f"TensorRT-LLM {NEWEST.version} has it." if known else fix,
        )
    elif model.role == "draft" and (kind.is_recurrent or kind.is_multimodal):
        what = "keeps a recurrent state" if kind.is_recurrent else "is multimodal"
        yield Refusal(f"{what}, and the LLM API runs such a model only as a target")
    else:
        if kind.is_multimodal and not any(name in checkpoint.source.files for name in PROCESSOR_FILES):
            yield Refusal(
                f"is multimodal and has no {' or '.join(PROCESSOR_FILES)}, which the LLM API reads even for text",
                "Copy them from the original checkpoint.",
            )
        for feature in _ignored_features(model):
            yield Refusal(f"has {feature}, which the LLM API does not implement")
    if (stored := checkpoint.quantization) and not _loads(stored):
        yield Refusal(
            f"is quantized by {stored.label}, which the LLM API does not load",
            "It loads Model Optimizer's exports, MXFP4, and FP8 with a scale for each channel or block of 128.",
        )


def head_refusals(plan: Plan, release: Release | None = None) -> Iterator[Refusal]:
    head, release = plan.head, release or assumed_release(plan)
    assert head
    yield from unimplemented_in_head(head, plan)
    for need in _head_lacks(plan, release):
        later = "A later release has it." if need not in _head_lacks(plan, NEWEST) else ""
        yield Refusal(f"needs {need}, which TensorRT-LLM {release.version} lacks", later)


def check_release(plan: Plan) -> Iterator[Finding]:
    """What else depends on the release, beside the refusals of each model and of a head."""
    release, target = assumed_release(plan), plan.target
    lacks = f"which TensorRT-LLM {release.version} lacks."
    for need in release.lacks_for_draft(described(target)) if plan.draft else ():
        yield Finding("error", f"A draft model needs {need}, {lacks}", "Use a head, no `draft`, or another backend.")
    for name in release.lacks_for_arguments(plan.recipe.engine_args):
        yield Finding("error", f"engine_args has {name}, {lacks}", "Remove it, or use a later release.")
    if not release_here() and not any(_needs(plan, NEWEST)):
        for subject, need in _needs(plan, TARGETED):
            message = (
                f"{subject} needs {need}, "
                f"which TensorRT-LLM {TARGETED.version}, the release in the default image, lacks."
            )
            yield Finding("warning", message, f"It loads only with a later release, such as {NEWEST.version}.")
    if plan.drafter and not drafter_of(plan):
        message = (
            f"Prompt lookup is off, because TensorRT-LLM {release.version} cannot take its rejected tokens "
            f"out of the recurrent state of the {target.label}."
        )
        yield Finding("warning", message, "Use a later release, or set speculation.prompt_lookup: false.")
    rope = rope_parameters(target.checkpoint.text_config)
    start = rope.get("llama_4_scaling_beta") and rope.get("original_max_position_embeddings")
    if start and target.max_seq_len > start and "query_scaling" not in release.features:
        message = f"Past {start} tokens, the {target.label} needs llama_4_scaling_beta, {lacks}"
        yield Finding("error", message, f"Set limits.max_seq_len to {start} or less; it is {target.max_seq_len}.")


def drafter_of(plan: Plan) -> str | None:
    """The method that will draft, if any."""
    if plan.drafter == "lookup" and not assumed_release(plan).has_lookup_for(described(plan.target)):
        return None
    return plan.drafter


def _needs(plan: Plan, release: Release) -> Iterator[tuple[str, str]]:
    """Each part of the recipe that needs something which the release lacks, with that thing."""
    for model in plan.models:
        yield from ((f"The {model.label}", need) for need in release.lacks_for_model(described(model)))
    if plan.draft:
        yield from (("A draft model", need) for need in release.lacks_for_draft(described(plan.target)))
    if plan.head:
        yield from ((f"The {plan.head.label}", need) for need in _head_lacks(plan, release))
    yield from (("engine_args", name) for name in release.lacks_for_arguments(plan.recipe.engine_args))


def _head_lacks(plan: Plan, release: Release) -> list[str]:
    assert plan.head
    entry = plan.head.manifest_entry("head" if plan.head.has_files else None, {})
    return list(release.lacks_for_head(entry, settings_for_head(plan.head, plan), described(plan.target)))


def _ignored_features(model: ModelPlan) -> Iterator[str]:
    config, family = model.checkpoint.text_config, family_of(model.checkpoint.config)
    # For text, the sections of a multimodal RoPE all have the same position, which makes it the usual one.
    rope = {key: value for key, value in rope_parameters(config).items() if not key.startswith("mrope_")}
    if str(config.get("model_type")).startswith(_NO_ROPE_SCALING):
        yield from unsupported_rope(rope, ("default",)) if rope["rope_type"] != "mrope" else ()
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
