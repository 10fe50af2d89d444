"""The `vllm` backend, on which vLLM schedules and speculates, in a process and a Python environment of its own."""

from dataclasses import dataclass, field
from typing import Any

from ..record import FULL_OPTIONS, Backend
from ..tensorrt import MODEL_KEYS, QUANTIZATIONS
from .hosting import RELEASE, check_machine, launch

__all__ = ["BACKEND", "RELEASE", "VllmHeadSettings", "VllmSettings"]

BACKEND = Backend(
    name="vllm",
    image="specserve:vllm",
    quantizations=QUANTIZATIONS,
    options=(*FULL_OPTIONS, "adapter"),
    doubtful_options=("draft_tokens", "presence_penalty", "frequency_penalty"),
    device="gpu",
    check_machine=check_machine,
    launch=launch,
    needs=("GPUs",),
    draft_methods=("model", "lookup", "eagle3", "dflash", "dspark", "mtp"),
    model_keys=(*MODEL_KEYS, "nodes", "pipeline_parallel"),
    recipe_keys=("engine_args", "adapters"),
    modules=("transformers", "llguidance"),
    plans_rounds=False,
    quantizes=False,
    busy_cores=lambda ranks, instances: ranks[0] + instances + 1,
)


@dataclass(frozen=True)
class VllmSettings:
    """The manifest's settings for the target. The draft has none."""

    arguments: dict[str, Any]  # for vLLM's EngineArgs: all that the build decides, apart from the manifest's own keys
    verified_tokens: int  # Drafts are cut to keep a step within this.
    engine_args: dict[str, Any] = field(default_factory=dict)  # the recipe's
    memory_gib: float | None = None  # the recipe's limit for each GPU


@dataclass(frozen=True)
class VllmHeadSettings:
    """The manifest's settings for a head."""

    longest_draft: int | None = None  # if the head itself has a limit
    speculative_config: dict[str, Any] = field(default_factory=dict)  # further keys of vLLM's
