"""Which checkpoints vLLM loads, and what it needs for them."""

from collections.abc import Iterator
from typing import Any

from specserve.runtime.backends.vllm import RELEASE

from ...errors import Finding
from ...models.architecture import rope_parameters
from ...models.checkpoint import Checkpoint
from ...models.checkpoint.quantization import StoredQuantization
from ...models.features import Refusal, not_a_decoder
from ...models.layers import experts_of
from ...models.plan import ModelPlan, Plan
from ...models.stored_tensors import strict_tensor_refusals
from . import catalog, heads

_VLLM = f"vLLM {RELEASE}"
# The sizes of recurrent layers that are divided among the ranks. A single group of Mamba's is copied instead.
_DIVIDED = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
_DIVIDED_UNLESS_ONE = ("n_groups", "mamba_n_groups")

tensor_refusals = strict_tensor_refusals  # vLLM fails on a weight that it cannot place.


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint = model.checkpoint
    if unfit := list(not_a_decoder(model)) or list(_unknown(checkpoint)):
        yield from unfit
    elif model.role == "draft":
        yield from _unfit_to_draft(checkpoint)
    if (stored := checkpoint.quantization) and not _least_sm(stored):
        yield Refusal(
            f"is quantized by {stored.label}, which {_VLLM} does not load",
            "It loads FP8, NVFP4, MXFP4, compressed-tensors, AWQ in 4 bits, and symmetric GPTQ in 4 or 8.",
        )


def _unknown(checkpoint: Checkpoint) -> Iterator[Refusal]:
    """vLLM would try an architecture that it does not list on transformers' code, which fails for many of them."""
    if not checkpoint.config.get("architectures"):
        yield Refusal("has no `architectures` in its config.json, so vLLM would load it without its head", "Add them.")
    elif checkpoint.architecture not in catalog.architectures():
        yield Refusal(f"is a {checkpoint.architecture}, which is not among the architectures of {_VLLM}")
    elif checkpoint.text_config.get("model_type") == "mistral4":
        yield Refusal(f"has a mistral4 decoder, which {_VLLM} loads only from Mistral's own format (params.json)")


def _unfit_to_draft(checkpoint: Checkpoint) -> Iterator[Refusal]:
    what, fix = f"is a {checkpoint.architecture}", "Use prompt lookup, a head, or a draft of another family."
    if catalog.has(checkpoint, "recurrent"):
        yield Refusal(f"{what}, and vLLM rolls back only the target's recurrent state, never a draft's", fix)
    elif catalog.has_mtp(checkpoint):
        yield Refusal(f"{what}, of which vLLM would load only the MTP head as a draft", fix)


def _least_sm(stored: StoredQuantization) -> int | None:
    """The oldest GPUs on which vLLM runs this format, or None if it does not load it."""
    if stored.algorithm:
        return catalog.MODELOPT_ALGORITHMS.get(stored.algorithm.upper())
    if stored.method == "awq" and stored.bits != 4:
        return None
    if stored.method == "gptq" and (stored.bits not in (4, 8) or not stored.settings.get("sym", True)):
        return None
    return catalog.QUANTIZATIONS.get(stored.method.replace("compressed_tensors", "compressed-tensors"))


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    head, target = plan.head, plan.target.checkpoint
    assert head
    if head.method == "mtp" and not head.has_files and head.layers and not catalog.has_mtp(target):
        yield Refusal(f"is inside a {target.architecture}, whose MTP layers {_VLLM} does not load")
    else:
        yield from heads.head_refusals(plan)


def check_family(plan: Plan, sm: int | None) -> Iterator[Finding]:
    """What the recipe asks and vLLM lacks for this family, on a GPU of that compute capability if it is known."""
    target = plan.target
    for model in plan.models:
        yield from _check_gpu(model, sm)
        if target.spec.dtype == "float16" and model.checkpoint.config.get("model_type") in catalog.WITHOUT_FLOAT16:
            message = f"target.dtype is float16, in which vLLM refuses the {model.label} as unstable."
            yield Finding("error", message, "Use bfloat16.")
    if target.checkpoint.architecture not in catalog.architectures():
        return
    lacks = f"but {_VLLM} has that for no {target.checkpoint.architecture}."
    if (stages := target.spec.pipeline_parallel) > 1 and not catalog.has(target.checkpoint, "stages"):
        yield Finding("error", f"target.pipeline_parallel is {stages}, {lacks}", "Raise tensor_parallel instead.")
    if plan.adapters and not catalog.has(target.checkpoint, "adapters"):
        yield Finding("error", f"The recipe has `adapters`, {lacks}", "Name one as target.model, to have it merged.")
    if catalog.has(target.checkpoint, "recurrent"):
        yield from _check_recurrent_split(target)
    if plan.draft and experts_of(plan.draft.checkpoint) and not experts_of(target.checkpoint):
        message = f"The {plan.draft.label} has experts, which vLLM sets up only if the target has them too."
        yield Finding("error", message, "Choose a dense draft.")


def _check_gpu(model: ModelPlan, sm: int | None) -> Iterator[Finding]:
    needs = {}
    if (stored := model.checkpoint.quantization) and (least := _least_sm(stored)):
        needs[f"is quantized by {stored.label}"] = least
    if model.checkpoint.setting("index_topk"):
        needs["has sparse attention"] = catalog.SPARSE_ATTENTION_SM
    for feature, least in needs.items():
        if sm and sm < least:
            message = f"The {model.label} {feature}, for which vLLM needs SM {least} or later, and the GPU is SM {sm}."
            yield Finding("error", message, "Choose another checkpoint, or a newer GPU.")


def _check_recurrent_split(target: ModelPlan) -> Iterator[Finding]:
    ranks = target.spec.ranks
    for key in (*_DIVIDED, *_DIVIDED_UNLESS_ONE):
        size = target.checkpoint.setting(key)
        if size and size % ranks and (size > 1 or key in _DIVIDED):
            message = f"The {target.label} has {key} = {size}, which {ranks} ranks do not split evenly."
            yield Finding("error", message, "Choose another target.tensor_parallel.")


def engine_settings(plan: Plan) -> dict[str, Any]:
    """The further arguments that vLLM needs for this family."""
    checkpoint, settings = plan.target.checkpoint, dict[str, Any]()
    config, is_nested = checkpoint.text_config, bool(checkpoint.config.get("text_config"))
    if catalog.has(checkpoint, "multimodal"):
        settings["language_model_only"] = True  # vLLM then loads no towers, and reads no processor's files.
    if config.get("model_type") == "llama4_text":
        # vLLM ignores this key of the config, and would go by max_model_len.
        tuning = bool(config.get("attn_temperature_tuning", True))
        settings["override_generation_config"] = {"attn_temperature_tuning": tuning}
    if config.get("model_type") == "gemma4_text" and is_nested and not checkpoint.config.get("vision_config"):
        settings["hf_overrides"] = {"architectures": ["Gemma4ForCausalLM"]}  # Its multimodal class needs the tower.
    rope = rope_parameters(config) if config.get("model_type") == "ministral3" else {}
    if beta := rope.get("llama_4_scaling_beta"):
        # vLLM scales the queries of long contexts only if it finds this setting under Mistral's own name.
        scaling = {"beta": beta, "original_max_position_embeddings": rope.get("original_max_position_embeddings")}
        override = {"llama_4_scaling": scaling}
        settings["hf_overrides"] = {"text_config": override} if is_nested else override
    return settings
