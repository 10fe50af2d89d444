"""The arguments for vLLM's `EngineArgs`, as plain data."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ...api.manifest import Manifest
from ...api.options import MAX_LOGPROBS
from ..delegation import draft_schedule, merged
from . import VllmHeadSettings, VllmSettings

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM has kernels for
NGRAM_SIZES = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}


def engine_arguments(root: Path, manifest: Manifest) -> dict[str, Any]:
    settings = manifest.target.settings_as(VllmSettings)
    arguments: dict[str, Any] = {
        "model": str((root / manifest.target.path).absolute()),
        "tokenizer": str((root / manifest.tokenizer).absolute()),
        "tokenizer_mode": "hf",
        "generation_config": "vllm",  # Each request states its own sampling.
        "max_model_len": manifest.target.max_seq_len,
        "max_num_seqs": manifest.max_batch_size,
        "structured_outputs_config": {"backend": "guidance"},
        "max_logprobs": MAX_LOGPROBS,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if adapters := manifest.adapters.values():
        rank = next(size for size in _LORA_RANKS if size >= max(adapter.rank for adapter in adapters))
        # A step can use as many adapters as it has requests. The others wait in the host's memory.
        on_gpu = min(len(adapters), manifest.max_batch_size)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": on_gpu, "max_cpu_loras": len(adapters)}
    if speculation := _speculative_config(root, manifest, settings):
        arguments |= {"speculative_config": speculation, "per_request_spec_decode_metrics": "detailed"}
    return merged(merged(arguments, settings.arguments), settings.engine_args)


def _speculative_config(root: Path, manifest: Manifest, settings: VllmSettings) -> dict[str, Any] | None:
    length, config = manifest.max_draft_tokens, dict[str, Any]()
    if head := manifest.head:
        own = TypeAdapter(VllmHeadSettings).validate_python(head.settings)
        length, config = min(length, own.longest_draft or length), {"method": head.method, **own.speculative_config}
    elif manifest.draft:
        config = {"method": "draft_model"}
    elif manifest.prompt_lookup:
        config = {"method": "ngram", **NGRAM_SIZES}
    else:
        return None
    if (drafter := manifest.head or manifest.draft) and drafter.path:
        config["model"] = str((root / drafter.path).absolute())
    if schedule := draft_schedule(length, manifest.max_batch_size, settings.verified_tokens):
        lengths = schedule if manifest.max_batch_size in schedule else {**schedule, manifest.max_batch_size: 0}
        ranges = zip([0, *lengths], lengths.items(), strict=False)
        config["num_speculative_tokens_per_batch_size"] = [(before + 1, most, each) for before, (most, each) in ranges]
    return config | {"num_speculative_tokens": length, "rejection_sample_method": "standard"}
