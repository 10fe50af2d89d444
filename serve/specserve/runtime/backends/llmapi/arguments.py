"""The arguments for TensorRT-LLM's `LLM`. Field names differ between releases, so they are read from its classes."""

from importlib.metadata import version
from inspect import signature
from pathlib import Path
from typing import Any

from tensorrt_llm import SamplingParams, llmapi

from ...api.errors import UnsupportedOption
from ...api.manifest import Manifest
from ...api.options import Options
from ...api.tokens import TokenRequest
from . import LlmApiSettings

_NGRAM_SIZE = 4
_GREEDY_DRAFTS = "_allow_greedy_draft_tokens"


def llm_arguments(root: Path, manifest: Manifest) -> dict[str, Any]:
    settings = manifest.target.settings_as(LlmApiSettings)
    cache = {"max_tokens": settings.kv_cache_tokens, "dtype": settings.kv_cache_dtype}
    arguments = {
        "model": str((root / manifest.target.path).absolute()),
        "skip_tokenizer_init": True,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": len(settings.gpus),
        "max_batch_size": manifest.max_batch_size,
        "max_seq_len": manifest.target.max_seq_len,
        "max_num_tokens": settings.max_num_tokens,
        # Upstream tests a draft model only without block reuse.
        "kv_cache_config": llmapi.KvCacheConfig(**cache, enable_block_reuse=not manifest.draft),
    }
    if settings.expert_parallel > 1:
        arguments["moe_expert_parallel_size"] = settings.expert_parallel
    if config := _speculative_config(root, manifest):
        arguments |= {"speculative_config": config, "disable_overlap_scheduler": True}
    return arguments


def _speculative_config(root: Path, manifest: Manifest) -> Any:
    fields: dict[str, Any]
    if manifest.draft:
        kind = llmapi.DraftTargetDecodingConfig
        name = "speculative_model" if "speculative_model" in kind.model_fields else "speculative_model_dir"
        fields = {name: str((root / manifest.draft.path).absolute())}
    elif not manifest.prompt_lookup:
        return None
    elif hasattr(llmapi, "NGramDecodingConfig"):
        # A public pool would draft one request's text for another.
        kind, fields = llmapi.NGramDecodingConfig, {"max_matching_ngram_size": _NGRAM_SIZE, "is_public_pool": False}
    else:
        kind, fields = llmapi.SADecodingConfig, {}
    # In releases that have these switches, leaving them off makes sampled requests greedy or drops their penalties.
    fields |= {name: True for name in ("allow_advanced_sampling", "enable_penalty") if name in kind.model_fields}
    config = kind(max_draft_len=manifest.max_draft_tokens, **fields)
    if manifest.draft and hasattr(config, _GREEDY_DRAFTS):
        # 1.2 drafts greedily and then accepts as if it had sampled, which favours the draft's tokens heavily.
        # With this off the draft does sample, at the cost of a launch for each of its tokens.
        setattr(config, _GREEDY_DRAFTS, False)
    return config


def samples_with_bias(arguments: dict[str, Any]) -> bool:
    """TensorRT-LLM 1.2 samples with a bias when it has a draft model. Only some of its releases can turn that off."""
    config = arguments.get("speculative_config")
    with_draft = isinstance(config, llmapi.DraftTargetDecodingConfig)
    return with_draft and version("tensorrt_llm").startswith("1.2.") and not hasattr(config, _GREEDY_DRAFTS)


def has_common_sampler(speculation: Any) -> bool:
    """Whether tokens are chosen as without speculation. Modes that run in one engine have a sampler that does less."""
    if isinstance(speculation, llmapi.DraftTargetDecodingConfig):
        return version("tensorrt_llm").startswith("1.2.")
    return speculation is None or isinstance(speculation, getattr(llmapi, "NGramDecodingConfig", ()))


def check_options(options: Options, draft_length: int, biased: bool = False) -> None:
    """Refuse what TensorRT-LLM would accept and then ignore, or get wrong."""
    if biased and not options.greedy:
        raise UnsupportedOption(
            f"temperature is {options.temperature:g}, but TensorRT-LLM 1.2 samples with a bias when it has "
            "a draft model. Use temperature 0, a later release, or `backend: tensorrt`.",
            param="temperature",
        )
    if options.draft_tokens not in (None, draft_length):
        raise UnsupportedOption(
            f"draft_tokens is {options.draft_tokens}, "
            f"but the llmapi backend drafts {draft_length} for every request. Leave it out.",
            param="draft_tokens",
        )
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


def sampling_params(request: TokenRequest) -> Any:
    options, ends = request.options, sorted(request.end_ids)
    sampling = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.nucleus}
    if options.min_p:
        sampling["min_p"] = options.min_p
    extras: dict[str, Any] = _penalties(options) if options.penalized else {}
    if options.penalized and request.penalty_start:  # Every release that has the penalties has this too.
        extras["prompt_ignore_length"] = request.penalty_start
    if options.logprobs is not None:
        extras["logprobs"] = max(options.logprobs, 1)  # For 1.2, 0 means none at all.
    if request.constraint:
        extras["guided_decoding"] = llmapi.GuidedDecodingParams(grammar=request.constraint.lark)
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
    """Every release has the field. The change that made the sampler read it also made it a reason to sample."""
    is_greedy = getattr(SamplingParams, "params_imply_greedy_decoding", None)
    return is_greedy is not None and "min_p" in signature(is_greedy).parameters


def _penalties(options: Options) -> dict[str, float]:
    return {name: getattr(options, name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")}
