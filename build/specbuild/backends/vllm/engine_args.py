"""Which of vLLM's `EngineArgs` a recipe may set. They are those that change only its speed or its use of memory."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from specserve.runtime.api.errors import brief
from specserve.runtime.backends.vllm.arguments import NGRAM_SIZES

from ...errors import Finding
from ...models.plan import Plan
from ..engine_args import EngineArguments, flattened, section

# Which kernels there are depends on the GPU and the model, so only vLLM can judge these names.
_KERNELS = ("attention_backend", "moe_backend", "linear_backend", "all2all_backend", "sparse_indexer_topk_backend")
ALLOWED: dict[str, Any] = {
    # Memory
    "gpu_memory_utilization": Annotated[float, Field(gt=0, le=1)],
    "kv_cache_memory_bytes": PositiveInt | None,
    "block_size": Literal[16, 32, 64, 128, 256],
    "watermark": Annotated[float, Field(ge=0, lt=1)],
    "cpu_offload_gb": NonNegativeFloat,
    "kv_offloading_size": PositiveFloat,
    "enable_prefix_caching": bool,
    # Scheduling
    "long_prefill_token_threshold": NonNegativeInt,
    "scheduler_reserve_full_isl": bool,
    # Kernels and compilation
    **dict.fromkeys(_KERNELS, str),
    **dict.fromkeys(("enforce_eager", "enable_flashinfer_autotune", "use_fp64_gumbel"), bool),
    "gdn_prefill_backend": Literal["flashinfer", "triton", "cutedsl"],
    "optimization_level": Literal[0, 1, 2, 3],
    "performance_mode": Literal["balanced", "interactivity", "throughput"],
    "max_cudagraph_capture_size": PositiveInt,
    **section(
        "compilation_config",
        custom_ops=list[Annotated[str, Field(pattern=r"^(all|none|[+-]\w+)$")]],
        cudagraph_mode=Literal["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"],
    ),
    # Several GPUs. vLLM binds only its workers to NUMA nodes, so numa_bind does nothing for a single GPU.
    **dict.fromkeys(("disable_custom_all_reduce", "enable_ep_weight_filter", "numa_bind"), bool),
    **dict.fromkeys(("distributed_timeout_seconds", "cpu_distributed_timeout_seconds"), PositiveInt),
    # Loading and logs
    "safetensors_load_strategy": Literal["lazy", "eager", "prefetch"],
    "safetensors_prefetch_num_threads": PositiveInt,
    **dict.fromkeys(("release_weight_page_cache", "disable_log_stats"), bool),
    # Adapters
    **dict.fromkeys(("fully_sharded_loras", "specialize_active_lora"), bool),
}
# A drafter cannot change an answer.
_OF_A_MODEL = section(
    "speculative_config",
    draft_sample_method=Literal["greedy", "probabilistic"],
    enforce_eager=bool,
    attention_backend=str,
    moe_backend=str,
)
ALLOWED_FOR_DRAFTER: dict[str, dict[str, Any]] = {
    "lookup": section("speculative_config", prompt_lookup_min=PositiveInt, prompt_lookup_max=PositiveInt),
    **dict.fromkeys(("model", "eagle3", "dflash", "dspark", "mtp"), _OF_A_MODEL),
}
_FROM_RECIPE = {
    "target.model": ("model", "model_weights", "hf_config_path", "tokenizer", "tokenizer_mode", "quantization"),
    "target.revision": ("revision", "code_revision", "tokenizer_revision"),
    "target.dtype": ("dtype",),
    "target.trust_remote_code": ("trust_remote_code",),
    "target.tensor_parallel": ("tensor_parallel_size",),
    "target.pipeline_parallel": ("pipeline_parallel_size",),
    "target.expert_parallel": ("enable_expert_parallel",),
    "target.nodes": ("nnodes", "distributed_executor_backend"),
    "target.gpus": ("device_ids",),
    "target.kv_cache_quantization": ("kv_cache_dtype",),
    "`serve --leader` and `--node-rank`": ("master_addr", "master_port", "node_rank"),
    "name": ("served_model_name",),
    "adapters": ("enable_lora", "max_lora_rank", "max_loras", "max_cpu_loras"),
    "draft": ("spec_method", "spec_model", "speculative_config.method", "speculative_config.model"),
    "speculation.max_draft_tokens": ("spec_tokens", "speculative_config.num_speculative_tokens"),
    "limits.max_seq_len": ("max_model_len", "speculative_config.max_model_len"),
    "limits.max_batch_size": ("max_num_seqs", "max_num_active_seqs"),
    "limits.max_num_tokens": ("max_num_batched_tokens", "max_num_scheduled_tokens"),
    "limits.max_queue": ("max_num_queued_reqs", "max_num_queued_tokens"),
    "chat.reasoning_format": ("reasoning_parser", "reasoning_config"),
}
_REFUSED = {
    "would change the answers": (
        *("hf_overrides", "model_class_overrides", "model_impl", "load_format", "quantization_config"),
        *("generation_config", "override_generation_config", "logits_processors", "logprobs_mode", "masked_token_ids"),
        *("watermark_config", "disable_sliding_window", "kv_sharing_fast_prefill", "swa_bounded_replay"),
        *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "lora_dtype", "lora_target_modules"),
        *("structured_outputs_config", "speculative_config.rejection_sample_method"),
        *("speculative_config.synthetic_acceptance_rates", "speculative_config.synthetic_acceptance_length"),
    ),
    "could let others learn of a caller's text": (
        *("prefix_caching_hash_algo", "kv_events_config", "kv_offloading_backend"),
        "speculative_config.suffix_decoding_corpus_tokens",
    ),
    # vLLM accepts these at first, and fails as it loads or at the first request.
    "stops vLLM with some drafters or settings": (
        *("speculative_config.draft_tensor_parallel_size", "speculative_config.use_local_argmax_reduction"),
        "speculative_config.enable_adaptive_verification",
    ),
    "could run any installed code": ("compilation_config.inductor_passes", "worker_cls", "scheduler_cls"),
    "would hide vLLM's rounds": ("stream_interval", "per_request_spec_decode_metrics"),
    "needs vLLM's own server, whereas specserve scales by replicas": ("data_parallel_size", "kv_transfer_config"),
}


def check_engine_args(plan: Plan) -> Iterator[Finding]:
    arguments = plan.recipe.engine_args
    table = EngineArguments(
        f"vLLM{' with this drafter' * ('speculative_config' in arguments)}",
        ALLOWED | ALLOWED_FOR_DRAFTER.get(plan.drafter or "", {}),
        {name: key for key, names in _FROM_RECIPE.items() for name in names},
        {name: reason for reason, names in _REFUSED.items() for name in names},
    )
    yield from (faults := list(table.check(arguments)))
    if not faults:
        yield from _check_together(flattened(arguments))


def _check_together(given: Mapping[str, Any]) -> Iterator[Finding]:
    least, most = (given.get(f"speculative_config.{key}", value) for key, value in NGRAM_SIZES.items())
    if least > most:
        message = f"engine_args makes prompt_lookup_min {least} and prompt_lookup_max {most}."
        yield Finding("error", message, "Set both, with the first no larger than the second.")
    for key in (key for key in given if key.endswith(_KERNELS)):
        message = f"engine_args has {key} {brief(given[key])}. vLLM checks that name only as it loads."
        yield Finding("warning", message, "Try it on the GPU that will serve.")
