"""Which of vLLM's `EngineArgs` a recipe may set. They are those that change only its speed or its use of memory."""

from ..engine_args import EngineArguments

_ALLOWED = (
    # Memory
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "watermark"),
    *("cpu_offload_gb", "cpu_offload_params", "offload_backend", "offload_group_size", "offload_num_in_group"),
    *("offload_prefetch_step", "offload_params", "kv_offloading_size", "kv_offloading_backend"),
    *("enable_prefix_caching", "disable_hybrid_kv_cache_manager", "mamba_block_size", "kv_cache_dtype_skip_layers"),
    # Scheduling
    *("long_prefill_token_threshold", "scheduler_reserve_full_isl", "pp_microbatch_min_tokens"),
    # Kernels and compilation
    *("enforce_eager", "compilation_config", "optimization_level", "performance_mode", "cudagraph_capture_sizes"),
    *("max_cudagraph_capture_size", "attention_backend", "moe_backend", "linear_backend", "mamba_backend"),
    *("mamba_prefill_backend", "gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend"),
    *("sparse_indexer_topk_backend", "enable_flashinfer_autotune", "use_fp64_gumbel"),
    # Several GPUs
    *("disable_custom_all_reduce", "all2all_backend", "all2all_timeout_seconds", "decode_context_parallel_size"),
    *("dcp_comm_backend", "enable_eplb", "eplb_config", "expert_placement_strategy", "enable_ep_weight_filter"),
    *("distributed_timeout_seconds", "cpu_distributed_timeout_seconds", "numa_bind", "numa_bind_nodes"),
    # Loading and logs
    *("safetensors_load_strategy", "safetensors_prefetch_num_threads", "safetensors_prefetch_block_size"),
    *("max_parallel_loading_workers", "release_weight_page_cache", "disable_log_stats"),
    # Adapters
    *("max_loras", "fully_sharded_loras", "specialize_active_lora"),
    # The drafter, which cannot change an answer
    *(
        f"speculative_config.{key}"
        for key in (
            *("prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size", "draft_sample_method"),
            *("draft_temperature_scale", "draft_lm_head_quantization", "use_local_argmax_reduction", "enforce_eager"),
            *("attention_backend", "moe_backend", "kv_cache_dtype", "enable_adaptive_verification"),
            *("dspark_draft_topk", "num_speculative_tokens_per_batch_size"),
        )
    ),
)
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
    "adapters": ("enable_lora", "max_lora_rank", "max_cpu_loras"),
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
    "could let one caller learn of another's text": (
        *("prefix_caching_hash_algo", "kv_events_config", "speculative_config.suffix_decoding_corpus_tokens"),
    ),
    "would hide vLLM's rounds": ("stream_interval", "per_request_spec_decode_metrics"),
    "needs vLLM's own server, whereas specserve scales by replicas": ("data_parallel_size", "kv_transfer_config"),
}

ENGINE_ARGUMENTS = EngineArguments(
    "vLLM",
    _ALLOWED,
    {name: key for key, names in _FROM_RECIPE.items() for name in names},
    {name: reason for reason, names in _REFUSED.items() for name in names},
)
