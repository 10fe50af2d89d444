"""Which of a recipe's `adapters` vLLM computes as they were trained."""

from collections.abc import Iterator
from typing import Any

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD

from ...errors import Finding, RecipeError
from ...models.adapters import AdapterPlan, stored_modules
from ...models.checkpoint.lora.names import plain_name
from ...models.layers import experts_of
from ...models.plan import Plan

_MAX_RANK = 512


def check_adapters(plan: Plan) -> Iterator[Finding]:
    target = plan.target.checkpoint
    for each in plan.adapters:
        if features := list(dict.fromkeys(_unserved_features(each, str(target.text_config.get("model_type"))))):
            message = f"The {each.label} has {' and '.join(features)}, which the vllm backend serves only merged."
            yield Finding("error", message, "Name it as target.model, in a recipe of its own.")
        elif target.tensor_shapes:
            try:
                stored_modules(each, target, target.tensor_shapes)
            except RecipeError as error:
                yield Finding("error", str(error))


def adapter_settings(plan: Plan) -> dict[str, Any]:
    """Unless it is told the modules, vLLM keeps room for a LoRA of every expert, and runs them on other kernels."""
    if not (plan.adapters and experts_of(plan.target.checkpoint)):
        return {}
    names = {pair.module.rpartition(".")[2] for adapter in plan.adapters for pair in adapter.pairs}
    return {"lora_target_modules": sorted(names)}


def _unserved_features(plan: AdapterPlan, family: str) -> Iterator[str]:
    adapter, config = plan.adapter, plan.adapter.config
    if plan.rank > _MAX_RANK:
        yield f"a rank of {plan.rank}, above {_MAX_RANK}"
    yield from (key for key in ("use_dora", "lora_bias", "trainable_token_indices") if getattr(config, key))
    if whole := sorted([*adapter.trained, *adapter.frozen]):
        yield f"whole tensors, such as {whole[0]}"
    for pair in plan.pairs:
        steps = pair.module.split(".")
        # vLLM passes over these unless it is told otherwise, and then it refuses prompt_logprobs.
        if pair.is_embedding or plain_name(f"{pair.module}.weight") in (EMBEDDINGS, LM_HEAD):
            yield "a LoRA of the embeddings or the head"
        # Its families differ in the layout that they take for experts, and some pass over a router's matrices.
        if "experts" in steps or "router" in steps or steps[-1] == "gate":
            yield "a LoRA of routed experts or their router"
        # vLLM reorders the rows of these two as it loads Llama 4, and leaves an adapter's as they are.
        if family.startswith("llama4") and steps[-1] in ("q_proj", "k_proj"):
            yield "a LoRA of Llama 4's q_proj or k_proj"
