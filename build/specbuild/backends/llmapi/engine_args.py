"""Which of the LLM API's own arguments a recipe may give as `engine_args`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ...errors import Finding
from ..engine_args import EngineArguments, flattened, section

_Fraction = Annotated[float, Field(ge=0, le=1)]


# Each has the values that upstream takes, less any that would compute in a lower precision or undo a precaution.
_ALLOWED: dict[str, Any] = {
    **dict.fromkeys(("enable_attention_dp", "enable_lm_head_tp_in_adp", "enable_chunked_prefill"), bool),
    **dict.fromkeys(("enable_autotuner", "enable_min_latency", "enable_low_latency_host_dispatch"), bool),
    **dict.fromkeys(("print_iter_log", "enable_iter_perf_stats", "enable_layerwise_nvtx_marker"), bool),
    "allreduce_strategy": Literal["AUTO", "NCCL", "UB", "MINLATENCY", "ONESHOT", "TWOSHOT", "MNNVL", "NCCL_SYMMETRIC"],
    "batch_wait_timeout_ms": NonNegativeFloat,
    "batch_wait_timeout_iters": NonNegativeInt,
    "batch_wait_max_tokens_ratio": _Fraction,
    "garbage_collection_gen0_threshold": NonNegativeInt,
    "prefill_cuda_graph_backend": Literal["disabled", "piecewise", "breakable"],
    "prefill_capture_num_tokens": list[PositiveInt],
    **section(
        "attention_dp_config", enable_balance=bool, timeout_iters=NonNegativeInt, batching_wait_iters=NonNegativeInt
    ),
    **section("cuda_graph_config", batch_sizes=list[PositiveInt], max_batch_size=NonNegativeInt, enable_padding=bool),
    **section("moe_config", backend=str, max_num_tokens=PositiveInt, disable_finalize_fusion=bool),
    **section("nvfp4_gemm_config", allowed_backends=list[str]),
    **section(
        "scheduler_config",
        capacity_scheduler_policy=Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"],
        context_chunking_policy=Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"],
    ),
    **section(
        "torch_compile_config",
        enable_fullgraph=bool,
        enable_inductor=bool,
        enable_piecewise_cuda_graph=bool,
        capture_num_tokens=list[PositiveInt],
        enable_userbuffers=bool,
        max_num_streams=PositiveInt,
    ),
    **section(
        "kv_cache_config",
        enable_block_reuse=Literal[False],
        enable_partial_reuse=bool,
        copy_on_partial_reuse=bool,
        free_gpu_memory_fraction=_Fraction,
        host_cache_size=NonNegativeInt,
        disk_cache_size=NonNegativeInt,
        disk_cache_path=str,
        tokens_per_block=Literal[8, 16, 32, 64, 128, 256],
        mamba_ssm_cache_dtype=Literal["auto", "float32"],
    ),
    **section(
        "kv_cache_config.mamba_state_config",
        periodic_snapshot_interval=PositiveInt,
        additional_snapshot_offsets_from_start=list[PositiveInt],
        additional_snapshot_offsets_from_end=list[NonNegativeInt],
    ),
}
_BLOCK_HEADS = section("speculative_config", attention_backend=Literal["VANILLA", "TRTLLM"])
_ALLOWED_FOR_DRAFTER = {
    "lookup": section("speculative_config", max_matching_ngram_size=PositiveInt),
    "dflash": _BLOCK_HEADS,
    "dspark": _BLOCK_HEADS,
}
_FROM_RECIPE = {
    "model": "target.model",
    "revision": "target.revision",
    "dtype": "target.dtype",
    "trust_remote_code": "target.trust_remote_code",
    "tensor_parallel_size": "target.tensor_parallel",
    "moe_expert_parallel_size": "target.expert_parallel",
    "moe_tensor_parallel_size": "target.expert_parallel",
    "max_batch_size": "limits.max_batch_size",
    "max_seq_len": "limits.max_seq_len",
    "max_input_len": "limits.max_seq_len",
    "max_num_tokens": "limits.max_num_tokens",
    **section(
        "kv_cache_config",
        dtype="target.kv_cache_quantization",
        max_tokens="gpu_memory_gib",
        max_gpu_total_bytes="gpu_memory_gib",
    ),
    **section(
        "speculative_config",
        decoding_type="draft.method",
        speculative_model="draft.model",
        speculative_model_dir="draft.model",
        max_draft_len="speculation.max_draft_tokens",
        num_nextn_predict_layers="speculation.max_draft_tokens",
        block_size="speculation.max_draft_tokens",
        sa_config="speculation.prompt_lookup",
    ),
}
_REASONS = {
    "would change the answers": (
        "model_kwargs load_format force_dynamic_quantization sparse_attention_config kv_cache_compression_config "
        "generation_config max_beam_width enable_lora lora_config batched_logits_processor enable_mla_skip_correction "
        "moe_config.use_low_precision_moe_combine kv_cache_config.max_attention_window "
        "kv_cache_config.sink_token_length kv_cache_config.mamba_ssm_stochastic_rounding "
        "speculative_config.use_relaxed_acceptance_for_thinking speculative_config.relaxed_topk "
        "speculative_config.relaxed_delta speculative_config.allow_advanced_sampling "
        "speculative_config.advanced_sampling_mode speculative_config.enable_penalty"
    ),
    "would let a request draft from another's text": (
        "speculative_config.is_public_pool speculative_config.enable_global_pool speculative_config.global_pool_size"
    ),
    "would let one client's prompts turn speculation off for all": (
        "speculative_config.acceptance_window speculative_config.acceptance_length_threshold "
        "speculative_config.acceptance_rate_window_size speculative_config.acceptance_rate_threshold"
    ),
    "would make the counts of drafted and accepted tokens wrong": (
        "stream_interval speculative_config.max_concurrency speculative_config.draft_len_schedule"
    ),
    "is chosen to suit the model and its drafter": "attn_backend disable_overlap_scheduler disable_mm_encoder",
    "is set by specserve, which handles the text itself": (
        "tokenizer tokenizer_mode custom_tokenizer skip_tokenizer_init guided_decoding_backend reasoning_parser"
    ),
    "would need GPUs that the llmapi backend does not give it": "pipeline_parallel_size context_parallel_size",
}
_REFUSED = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}


def check_engine_args(arguments: Mapping[str, Any], drafter: str | None) -> Iterator[Finding]:
    """`drafter` is the method that will draft, if any."""
    allowed = _ALLOWED | _ALLOWED_FOR_DRAFTER.get(drafter or "", {})
    if arguments.get("cuda_graph_config", {}) is None:  # That is upstream's way to turn CUDA graphs off.
        arguments = {key: value for key, value in arguments.items() if key != "cuda_graph_config"}
    yield from EngineArguments("the LLM API", allowed, _FROM_RECIPE, _REFUSED).check(arguments)
    if {"cuda_graph_config.batch_sizes", "cuda_graph_config.max_batch_size"} <= flattened(arguments).keys():
        message = "engine_args has batch_sizes and max_batch_size in cuda_graph_config, and may have only one of them."
        yield Finding("error", message, "Remove either.")
    if arguments.get("enable_attention_dp") is True:
        message = "With enable_attention_dp, each GPU holds all the attention weights, which the memory plan splits."
        yield Finding("warning", message, "Leave room for them.")
