"""Which heads vLLM computes as they were trained, and how it must be given them."""

from collections.abc import Iterator

from specserve.runtime.backends.vllm import VllmHeadSettings

from ...models.features import Refusal
from ...models.heads import HeadPlan
from ...models.plan import Plan


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    yield from ()


def settings_for_head(head: HeadPlan, plan: Plan) -> VllmHeadSettings:
    return VllmHeadSettings(head.shape.block_tokens if head.shape else None)
