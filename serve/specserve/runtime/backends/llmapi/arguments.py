"""The arguments for TensorRT-LLM's `LLM`. Field names differ between releases, so they are read from its classes."""

from inspect import signature
from pathlib import Path
from typing import Any

from tensorrt_llm import SamplingParams, llmapi

from ...api.errors import UnsupportedOption
from ...api.manifest import Manifest
from ...api.options import Options
from ...api.tokens import TokenRequest
from ..delegation import check_draft_tokens, merged
from . import LlmApiSettings
from .speculation import SpeculationSetup


def llm_arguments(root: Path, manifest: Manifest, speculation: SpeculationSetup) -> dict[str, Any]:
    settings = manifest.target.settings_as(LlmApiSettings)
    cache: dict[str, Any] = {"max_tokens": settings.kv_cache_tokens, "dtype": settings.kv_cache_dtype}
    if not speculation.may_reuse_blocks:  # Naming it as True would overrule the models that turn it off themselves.
        cache["enable_block_reuse"] = False
    elif speculation.target.is_recurrent:  # It has snapshots, and its own default may still be not to use them.
        cache["enable_block_reuse"] = True
    arguments: dict[str, Any] = {
        "model": str((root / manifest.target.path).absolute()),
        "skip_tokenizer_init": True,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": len(settings.gpus),
        "max_batch_size": manifest.max_batch_size,
        "max_seq_len": manifest.target.max_seq_len,
        "max_num_tokens": settings.max_num_tokens,
        "kv_cache_config": cache,
    }
    if settings.expert_parallel > 1:
        arguments["moe_expert_parallel_size"] = settings.expert_parallel
    if speculation.target.is_multimodal and "disable_mm_encoder" in speculation.release.features:
        arguments["disable_mm_encoder"] = True
    if speculation.config is not None:
        arguments["speculative_config"] = speculation.config
        arguments["disable_overlap_scheduler"] = not speculation.overlaps_steps
    further = {name: value for name, value in settings.engine_args.items() if name != "speculative_config"}
    arguments = merged(arguments, further)
    return arguments | {"kv_cache_config": llmapi.KvCacheConfig(**arguments["kv_cache_config"])}


def check_options(options: Options, draft_length: int, sampling_fault: str, backs_off: bool) -> None:
    """Refuse what TensorRT-LLM would accept and then ignore, or get wrong."""
    if sampling_fault and not options.greedy:
        raise UnsupportedOption(
            f"temperature is {options.temperature:g}, but {sampling_fault}. "
            "Use temperature 0, a later release, or another backend.",
            param="temperature",
        )
    check_draft_tokens(options, "llmapi", draft_length, backs_off)
    lacking = {
        "seed": options.seed is not None and not options.greedy,
        "min_p": options.min_p > 0 and not options.greedy and not _knows_min_p(),
    }
    if "enable_penalty" not in llmapi.DraftTargetDecodingConfig.model_fields:
        lacking |= {name: value != getattr(Options, name) for name, value in _penalties(options).items()}
    for name in (name for name, asked in lacking.items() if asked):
        raise UnsupportedOption(
            f"{name} is {getattr(options, name)}, which the llmapi backend cannot honour on this TensorRT-LLM. "
            "Leave it out, or use another backend.",
            param=name,
        )


def check_logprobs(request: TokenRequest, speculation: SpeculationSetup) -> None:
    if request.options.logprobs is not None and (obstacle := _logprobs_obstacle(request, speculation)):
        raise UnsupportedOption(
            f"logprobs is {request.options.logprobs}, but on the llmapi backend {obstacle}", param="logprobs"
        )


def _logprobs_obstacle(request: TokenRequest, speculation: SpeculationSetup) -> str | None:
    options = request.options
    if speculation.in_one_engine:
        return (
            "this TensorRT-LLM gives none while it speculates. "
            "Leave it out, or build with no draft and with prompt_lookup: false."
        )
    # Both of these change the logits in place, before even the "raw" log probabilities are taken.
    if request.constraint:
        return f"they would come after the mask of {request.constraint.param}. Leave one of the two out."
    if options.penalized:
        return "they would come after the penalties. Leave it out, or the penalties."
    # Rejection sampling replaces the token whose log probability was recorded.
    with_draft = speculation.source == "model"
    if not options.greedy and (with_draft or not hasattr(SamplingParams, "logprobs_mode")):
        return "this TensorRT-LLM gives none for a sampled token. Use temperature 0, or another backend."
    return None


def sampling_params(request: TokenRequest, lark: str | None) -> Any:
    options, ends = request.options, sorted(request.end_ids)
    sampling = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.nucleus}
    if options.min_p:
        sampling["min_p"] = options.min_p
    extras: dict[str, Any] = _penalties(options) if options.penalized else {}
    if options.penalized and request.penalty_start:  # Every release that has the penalties has this too.
        extras["prompt_ignore_length"] = request.penalty_start
    if options.logprobs is not None:
        extras["logprobs"] = max(options.logprobs, 1)  # In release 1.2, 0 turns log probabilities off.
    if lark:
        extras["guided_decoding"] = llmapi.GuidedDecodingParams(grammar=lark)
    return SamplingParams(
        max_tokens=request.max_tokens,
        end_id=ends[0] if ends else 0,  # Without a tokenizer, TensorRT-LLM requires an end id.
        stop_token_ids=ends[1:] or None,
        ignore_eos=not ends,
        include_stop_str_in_output=True,  # Otherwise it removes tokens that it has already streamed.
        detokenize=False,
        **({"temperature": 0.0, "top_k": 1} if options.greedy else sampling),
        **extras,
    )


def _knows_min_p() -> bool:
    """Every release has the field. Those whose sampler reads it also take it into account in deciding on greediness."""
    is_greedy = getattr(SamplingParams, "params_imply_greedy_decoding", None)
    return is_greedy is not None and "min_p" in signature(is_greedy).parameters


def _penalties(options: Options) -> dict[str, float]:
    return {name: getattr(options, name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")}
