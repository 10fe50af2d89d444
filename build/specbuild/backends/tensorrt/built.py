"""An engine that exists: what its config.json says, and whether that is what was wanted."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve.runtime.api.json_files import parse_json
from specserve.runtime.backends.tensorrt.hosting import has_engines

from ...errors import BuildError
from ...models.plan import ModelPlan
from .corrections import corrections
from .settings import EngineSettings

GPU_FILE = "specserve.json"  # config.json does not record the GPU
_NO_DRAFTS, _EXTERNAL_DRAFTS = 1, 2


@dataclass(frozen=True)
class BuiltEngine:
    folder: Path
    version: str
    gpu_name: str | None
    facts: dict[str, Any]  # by their names in config.json

    @classmethod
    def read(cls, folder: Path) -> "BuiltEngine":
        try:
            config = parse_json((folder / "config.json").read_bytes())
            model, build = config["pretrained_config"], config["build_config"]
            facts = {**model, **model["mapping"], **model["quantization"], **build["plugin_config"], **build}
            facts |= {f"moe.{key}": value for key, value in (model.get("moe") or {}).items()}
            facts["kv_cache_type"] = str(build["kv_cache_type"]).lower()
            for key in ("vocab_size", "world_size", "max_seq_len", "max_num_tokens", "max_batch_size", "max_draft_len"):
                facts[key] = int(facts[key])
            version = str(config["version"])
            ours = parse_json((folder / GPU_FILE).read_bytes()) if (folder / GPU_FILE).exists() else {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BuildError(
                f"{folder} has no readable engine config.json ({type(error).__name__}: {error}). "
                "Name the --output_dir of trtllm-build, not a checkpoint."
            ) from error
        return cls(folder, version, ours.get("gpu"), facts)

    @property
    def usable_length(self) -> int:
        """trtllm-build adds room for drafts to max_seq_len, and a step must hold a whole sequence."""
        return int(min(self.facts["max_seq_len"] - self.facts["max_draft_len"], self.facts["max_num_tokens"]))

    @property
    def padded_vocab_size(self) -> int:
        ranks = self.facts["world_size"]
        return int(-(-self.facts["vocab_size"] // ranks) * ranks)

    def unfit_for(self, model: ModelPlan) -> Iterator[str]:
        """Why this engine cannot play the model's role."""
        facts, shape = self.facts, model.architecture
        yield from self.differences(
            {
                "hidden_size": shape.hidden_size,
                "num_hidden_layers": shape.layers,
                "num_attention_heads": shape.heads,
                "num_key_value_heads": shape.kv_heads,
                "rotary_base": shape.rope["rope_theta"] if "rotary_base" in facts else None,
                "tp_size": facts["world_size"],  # no pipeline parallelism
                "kv_cache_type": "paged",
                "use_paged_context_fmha": True,
                "gather_context_logits": False,
                "speculative_decoding_mode": _EXTERNAL_DRAFTS if model.role == "target" else _NO_DRAFTS,
            }
        )
        yield from self.differences(corrections(model))
        if not 0 <= facts["vocab_size"] - shape.vocab_size < 64:  # AWQ pads it
            yield f"vocab_size is {facts['vocab_size']}, but must be {shape.vocab_size}"
        if model.role == "target" and facts["max_draft_len"] < 1:
            yield "max_draft_len is 0; build with --speculative_decoding_mode draft_tokens_external --max_draft_len N"
        if facts.get("logits_dtype") not in ("float32", "float16"):
            yield f"logits_dtype is {facts.get('logits_dtype')!r}, but must be float32 or float16"
        if not has_engines(self.version):
            yield f"version is {self.version}, but must be from 1.0 to 1.2"
        # config.json is written first, so it can be there without the engine.
        for file in (self.folder / f"rank{rank}.engine" for rank in range(facts["world_size"])):
            if not file.is_file() or not file.stat().st_size:
                yield f"{file.name} is missing or empty"

    def unlike(self, asked: EngineSettings) -> Iterator[str]:
        """How a fresh engine differs from what trtllm-build was asked for."""
        yield from self.unfit_for(asked.model)
        yield from self.differences(
            {
                "dtype": asked.dtype,
                "logits_dtype": "float32",
                "world_size": asked.tensor_parallel,
                "quant_algo": asked.scheme.algorithm,
                "kv_cache_quant_algo": asked.kv_algorithm,
                "max_batch_size": asked.max_batch_size,
                "max_draft_len": asked.max_draft_len,
                "max_seq_len": asked.model.max_seq_len + asked.max_draft_len,
                "max_num_tokens": asked.max_num_tokens,
            }
        )

    def differences(self, wanted: dict[str, Any]) -> Iterator[str]:
        for key, value in wanted.items():
            if not _same(self.facts.get(key), value):
                yield f"{key} is {json.dumps(self.facts.get(key))}, but must be {json.dumps(value)}"


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(found, float) and isinstance(wanted, float):
        return math.isclose(found, wanted, rel_tol=1e-6)
    return bool(found == wanted)
