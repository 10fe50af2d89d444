"""Which of a recipe's `adapters` vLLM computes as they were trained."""

from collections.abc import Iterator

from ...errors import Finding, RecipeError
from ...models.adapters import AdapterPlan, stored_modules
from ...models.checkpoint.lora.names import EMBEDDINGS, HEAD, plain_name
from ...models.plan import Plan

_MAX_RANK = 512


def check_adapters(plan: Plan) -> Iterator[Finding]:
    target = plan.target.checkpoint
    for each in plan.adapters:
        if features := list(dict.fromkeys(_unserved_features(each))):
            message = f"The {each.label} has {' and '.join(features)}, which the vllm backend serves only merged."
            yield Finding("error", message, "Name it as target.model, in a recipe of its own.")
        elif target.tensor_shapes:
            try:
                stored_modules(each, target, target.tensor_shapes)
            except RecipeError as error:
                yield Finding("error", str(error))


def _unserved_features(plan: AdapterPlan) -> Iterator[str]:
    adapter, config = plan.adapter, plan.adapter.config
    if plan.rank > _MAX_RANK:
        yield f"a rank of {plan.rank}, above {_MAX_RANK}"
    yield from (key for key in ("use_dora", "lora_bias", "trainable_token_indices") if getattr(config, key))
    if whole := sorted([*adapter.trained, *adapter.frozen]):
        yield f"whole tensors, such as {whole[0]}"
    for pair in plan.pairs:
        steps = pair.module.split(".")
        # vLLM passes over these unless it is told otherwise, and then it refuses prompt_logprobs.
        if pair.is_embedding or plain_name(f"{pair.module}.weight") in (EMBEDDINGS, HEAD):
            yield "a LoRA of the embeddings or the head"
        # Its families differ in the layout that they take for experts, and some pass over a router's matrices.
        if "experts" in steps or "router" in steps or steps[-1] == "gate":
            yield "a LoRA of routed experts or their router"
