"""Engines that exist: what their config.json says, and whether they suit the plan."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specserve.machine.gpu_catalog import gpu_named, is_called
from specserve.runtime.api.files import parse_json
from specserve.runtime.api.manifest import Role
from specserve.runtime.backends.tensorrt.hosting import has_engines

from ...errors import BuildError, RecipeError, listed
from ...models.plan import ModelPlan, Plan
from ...recipe.trtllm_options import SCHEMES
from .conversion import corrections
from .settings import EngineSettings

GPU_FILE = "specserve.json"  # config.json does not record the GPU
_NO_DRAFTS, _EXTERNAL_DRAFTS = 1, 2
_SCHEME_NAMES = {scheme.algorithm: name for name, scheme in SCHEMES.items()}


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


def fit_plan(plan: Plan, engines: Mapping[Role, BuiltEngine]) -> Plan:
    """Fit a plan to engines that were built elsewhere. The engines supply any value that the recipe leaves out."""
    problems = [
        f"{engines[model.role].folder}, as the {model.role}: {problem}."
        for model in plan.models
        for problem in _problems(plan, model, engines[model.role])
    ]
    if len({engine.version for engine in engines.values()}) > 1:
        versions = " and ".join(engine.version for engine in engines.values())
        problems.append(f"The engines are from TensorRT-LLM {versions}, but one server has only one release.")
    if problems:
        raise RecipeError(f"{listed(problems)}\nChange the recipe, or build the engines with `specserve engines`.")

    recipe, facts = plan.recipe, engines["target"].facts
    drafts = min(recipe.speculation.max_draft_tokens, facts["max_draft_len"])
    limits = {"max_batch_size": min(recipe.limits.max_batch_size, facts["max_batch_size"])}
    built_on = gpu_named(engines["target"].gpu_name or "")
    sections = {
        "gpu": built_on.name if built_on else recipe.gpu,
        "limits": recipe.limits.model_copy(update=limits),
        "speculation": recipe.speculation.model_copy(update={"max_draft_tokens": drafts}),
    }
    target = _fitted(plan.target, engines["target"], plan.target.max_seq_len)
    draft = plan.draft and _fitted(plan.draft, engines["draft"], target.max_seq_len)
    return Plan(recipe.model_copy(update=sections), target, draft)


def _problems(plan: Plan, model: ModelPlan, engine: BuiltEngine) -> Iterator[str]:
    yield from engine.unfit_for(model)
    spec, facts = model.spec, engine.facts
    algorithm = EngineSettings(plan, model).scheme.algorithm
    if model.checkpoint.quantization:
        yield from engine.differences(
            {"quant_algo": algorithm} | ({"kv_cache_quant_algo": "FP8"} if model.fp8_kv_cache else {})
        )
    elif facts.get("quant_algo") not in _SCHEME_NAMES:
        yield f"quant_algo is {facts['quant_algo']}, which specserve cannot plan memory for"
    said: dict[str, tuple[str, Any]] = {
        "quantization": ("quant_algo", algorithm),
        "kv_cache_quantization": ("kv_cache_quant_algo", "FP8" if model.fp8_kv_cache else None),
        "dtype": ("dtype", facts.get("dtype") if spec.dtype == "auto" else spec.dtype),
        "tensor_parallel": ("world_size", spec.ranks),
        "expert_parallel": ("moe_ep_size", spec.expert_parallel),
        "gpus": ("world_size", spec.ranks),
    }
    yield from engine.differences(dict(fact for key, fact in said.items() if key in spec.model_fields_set))
    planned, built_on = gpu_named(plan.recipe.gpu or ""), gpu_named(engine.gpu_name or "")
    if planned and built_on and built_on != planned and not is_called(built_on, planned.name):
        yield f"the recipe's gpu is {planned.name}, but the engine runs only on {built_on.name}, which built it"
    longest = min(model.max_seq_len, engine.usable_length)
    yield from EngineSettings(plan, replace(model, max_seq_len=longest)).unfit_release(engine.version)
    if model.role == "draft":
        return
    limits, speculation = plan.recipe.limits, plan.recipe.speculation
    for section, key, most in (
        (limits, "max_seq_len", engine.usable_length),
        (limits, "max_batch_size", facts["max_batch_size"]),
        (speculation, "max_draft_tokens", facts["max_draft_len"]),
    ):
        if key in section.model_fields_set and getattr(section, key) > most:
            yield f"the recipe's {key} is {getattr(section, key)}, but the engine allows {most}"


def _fitted(model: ModelPlan, engine: BuiltEngine, longest: int) -> ModelPlan:
    facts = engine.facts
    actual = {
        "tensor_parallel": facts["world_size"],
        "kv_cache_quantization": "fp8" if facts.get("kv_cache_quant_algo") else "none",
    }
    return replace(
        model,
        spec=model.spec.model_copy(update=actual),
        quantization=model.quantization if model.checkpoint.quantization else _SCHEME_NAMES[facts.get("quant_algo")],
        built_limits={key: facts[key] for key in ("max_batch_size", "max_draft_len", "max_num_tokens")},
        max_seq_len=min(model.max_seq_len, longest, engine.usable_length),
    )
