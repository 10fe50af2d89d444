"""The `llmapi` backend, on which TensorRT-LLM's own PyTorch runtime speculates. "Upstream" here means TensorRT-LLM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...api.heads import HeadShape
from ..hosting import NVIDIA_ENTRYPOINT, Fact, Job, Launch, Machine
from ..record import USUAL_OPTIONS, Backend
from ..tensorrt import MODEL_KEYS, NEEDS, QUANTIZATIONS
from ..tensorrt.hosting import TARGETED_RELEASE, check_common, check_pyarrow, image_for, release_of, under_mpi

_OLDEST_OPENAI = "1.108.1"


def has_llm_api(version: str) -> bool:
    """Whether this backend is written for that release of TensorRT-LLM."""
    return release_of(version, parts=3) >= (1, 2, 1)


def _check_machine(machine: Machine, job: Job) -> Iterator[Fact]:
    if not job.serves:  # A build only copies files.
        return
    version, openai, use_image = machine.version("tensorrt_llm"), machine.version("openai"), f"Use {image_for()}."
    if version and has_llm_api(version):
        yield Fact("TensorRT-LLM", version)
    else:
        here = f"this machine has {version}" if version else "it is not installed here"
        found = f"The llmapi backend needs TensorRT-LLM {TARGETED_RELEASE} or later, and {here}."
        yield Fact("TensorRT-LLM", found, use_image)
    yield from check_common(machine, job, use_image)
    yield check_pyarrow(machine)
    # The LLM API's executor imports TensorRT-LLM's OpenAI server.
    if version and release_of(openai or "", parts=3) < release_of(_OLDEST_OPENAI, parts=3):
        here = f"this environment has {openai}" if openai else "it is not installed"
        found = f"TensorRT-LLM's LLM API loads no model without openai {_OLDEST_OPENAI} or later, and {here}."
        fix = f"Use the Dockerfile's llmapi image, or run: pip install 'openai>={_OLDEST_OPENAI},<3'"
        yield Fact("openai", found, fix)
    else:
        yield Fact("openai", openai or "not installed, and not needed")


def _launch(machine: Machine, gpus: Sequence[int], slots: int) -> Launch:
    """The LLM API takes the first GPUs that it sees, so it is shown only its own. From 1.3 on, it reports its use."""
    return under_mpi(len(gpus), {"CUDA_VISIBLE_DEVICES": machine.device_names(gpus), "TRTLLM_NO_USAGE_STATS": "1"})


BACKEND = Backend(
    name="llmapi",
    image="specserve:llmapi",
    quantizations=QUANTIZATIONS,
    # TensorRT-LLM's logit bias fails a batch whose last request has none. For a prompt's log probabilities it holds
    # the logits of the whole prompt, which the memory plan has no room for, and skips any prefix that is cached.
    options=(*USUAL_OPTIONS, "min_p", "penalize_prompt", "logprobs", "cache_salt"),
    doubtful_options=(
        *("seed", "draft_tokens", "min_p", "logprobs"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    ),
    device="gpu",
    check_machine=_check_machine,
    launch=_launch,
    needs=NEEDS,
    entrypoint=NVIDIA_ENTRYPOINT,
    draft_methods=("model", "lookup", "eagle3", "dflash", "dspark", "mtp"),
    model_keys=MODEL_KEYS,
    recipe_keys=("engine_args",),
    plans_rounds=False,
    quantizes=False,
    busy_cores=lambda ranks, instances: ranks[0] + instances + 1,  # The draft runs in the target's workers.
)


@dataclass(frozen=True)
class LlmApiSettings:
    """The manifest's settings for the target. The draft has none."""

    gpus: list[int]
    trust_remote_code: bool
    max_num_tokens: int
    kv_cache_tokens: int
    kv_cache_dtype: Literal["auto", "fp8"]
    expert_parallel: int = 1
    verified_tokens: int | None = None  # Drafts are cut to keep a step within this. With None, they never are.
    is_recurrent: bool = False  # whether some of its layers keep a state in place of a KV cache
    engine_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HeadSettings:
    """The manifest's settings for a head."""

    longest_draft: int | None = None  # if the head itself has a limit
    fits_target_cache: bool = True  # whether its layers can be further layers of the target's KV cache


def captured_layers(shape: HeadShape) -> list[int]:
    """Upstream numbers a tap by the layer that outputs it, which is one before the layer that takes it as input."""
    return [tap - 1 for tap in shape.taps]
