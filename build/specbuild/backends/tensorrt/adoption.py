"""Fits a plan to engines that were built elsewhere. The engines supply any value that the recipe leaves out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from specserve.machine.gpu_catalog import gpu_named, is_called

from ...errors import RecipeError, listed
from ...models.plan import ModelPlan, Plan, Role
from ...recipe.quantization import SCHEMES
from .built import BuiltEngine
from .settings import EngineSettings

_NAMES = {scheme.algorithm: name for name, scheme in SCHEMES.items()}


def fit_plan(plan: Plan, engines: Mapping[Role, BuiltEngine]) -> Plan:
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
    elif facts.get("quant_algo") not in _NAMES:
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
        quantization=model.quantization if model.checkpoint.quantization else _NAMES[facts.get("quant_algo")],
        built_limits={key: facts[key] for key in ("max_batch_size", "max_draft_len", "max_num_tokens")},
        max_seq_len=min(model.max_seq_len, longest, engine.usable_length),
    )
