"""A recipe with its checkpoints opened, its defaults filled in and its faults found. No weights yet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends import BACKENDS

from ..errors import Finding, RecipeError, listed
from ..recipe import ModelSpec, Recipe
from ..store.cache import Cache
from .architecture import Architecture, read_architecture
from .chat import ChatPlan, check_chat
from .checkpoint import Checkpoint, open_checkpoint
from .generation_defaults import check_generation_defaults
from .pair import check_pair

Role = Literal["target", "draft"]

_DEFAULT_MAX_SEQ_LEN = 4096


@dataclass(frozen=True)
class ModelPlan:
    role: Role
    spec: ModelSpec
    checkpoint: Checkpoint
    quantization: str
    max_seq_len: int
    built_limits: Mapping[str, int] = field(default_factory=dict)  # of an engine that exists already

    @property
    def label(self) -> str:
        return f"{self.role} {self.checkpoint.name}"

    @property
    def fp8_kv_cache(self) -> bool:
        """On TensorRT-LLM, a checkpoint that was calibrated for one keeps it."""
        stored = self.checkpoint.quantization
        return self.spec.kv_cache_quantization == "fp8" or bool(stored and stored.kv_cache == "FP8")

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.checkpoint.config, self.checkpoint.name)

    def manifest_entry(self, path: str) -> EngineEntry:
        return EngineEntry(
            model=Path(self.spec.model).name if self.spec.is_local else self.spec.model,
            revision=self.checkpoint.source.commit,
            path=path,
            quantization=self.quantization,
            vocab_size=self.checkpoint.vocab_size,
            max_seq_len=self.max_seq_len,
        )


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    target: ModelPlan
    draft: ModelPlan | None

    @property
    def models(self) -> list[ModelPlan]:
        return [self.target, self.draft] if self.draft else [self.target]

    @cached_property
    def chat(self) -> ChatPlan:
        return ChatPlan(self.target.checkpoint, self.recipe.chat)


def make_plan(recipe: Recipe, cache: Cache) -> Plan:
    specs: dict[Role, ModelSpec | None] = {"target": recipe.target, "draft": recipe.draft}
    models: dict[Role, ModelPlan] = {}
    problems = []
    for role, spec in specs.items():
        if spec is None:
            continue
        try:
            checkpoint = open_checkpoint(spec, cache, pickles=BACKENDS[recipe.backend].loads_with_transformers)
        except RecipeError as error:
            problems.append(f"{role}: {error}")
            continue
        context = checkpoint.context_length or _DEFAULT_MAX_SEQ_LEN
        if "target" in models:
            length = min(models["target"].max_seq_len, spec.max_seq_len or context)
        else:
            length = recipe.limits.max_seq_len or spec.max_seq_len or min(context, _DEFAULT_MAX_SEQ_LEN)
        quantization = spec.quantization or BACKENDS[recipe.backend].quantizations[0]
        if quantization == "none" and checkpoint.quantization:
            quantization = checkpoint.quantization.name
        models[role] = ModelPlan(role, spec, checkpoint, quantization, length)
    if problems:
        raise RecipeError(listed(problems))
    return Plan(recipe, models["target"], models.get("draft"))


def check_plan(plan: Plan) -> Iterator[Finding]:
    """What is wrong with a plan on any backend."""
    backend = BACKENDS[plan.recipe.backend]
    if plan.draft and "model" not in backend.draft_methods:
        yield Finding("error", f"The {backend.name} backend runs no draft model.", "Remove `draft`.")
    if plan.draft:
        yield from check_pair(plan.target.checkpoint, plan.draft.checkpoint)
    yield from _check_lengths(plan)
    yield from _check_text(plan.target.checkpoint)
    yield from check_chat(plan.chat)
    yield from check_generation_defaults(plan.target.checkpoint, backend)
    if plan.recipe.model_name == "tensorrt_llm_bls" and "sampling_defaults" not in plan.recipe.model_fields_set:
        yield Finding(
            "note",
            "TensorRT-LLM's clients expect a request with neither top_k nor top_p to be greedy, "
            "and here it is sampled at its temperature.",
            "For their rule, set `sampling_defaults: tensorrt_llm`.",
        )


def check_weight_files(model: ModelPlan) -> Iterator[Finding]:
    try:
        model.checkpoint.weight_files  # noqa: B018
    except RecipeError as error:
        yield Finding("error", str(error))


def _check_lengths(plan: Plan) -> Iterator[Finding]:
    limit, own = plan.recipe.limits.max_seq_len, plan.target.spec.max_seq_len
    if limit and own and limit != own:
        yield Finding("error", f"limits.max_seq_len is {limit}, but target.max_seq_len is {own}.", "Keep one.")
    for model in plan.models:
        context = model.checkpoint.context_length
        if context and model.max_seq_len > context:
            key = f"{model.role if model.spec.max_seq_len else 'limits'}.max_seq_len"
            yield Finding(
                "error",
                f"{key} is {model.spec.max_seq_len or limit}, but the context of {model.label} is {context} tokens.",
                f"Set it to {context} or less.",
            )
    if plan.draft and plan.draft.max_seq_len < plan.target.max_seq_len:
        yield Finding("note", f"Past {plan.draft.max_seq_len} tokens, a request goes on without the draft model.")


def _check_text(target: Checkpoint) -> Iterator[Finding]:
    if not target.end_ids:
        yield Finding(
            "warning",
            f"{target.name} names no end token, so every answer will run to max_tokens.",
            "Set eos_token_id in its generation_config.json.",
        )
    if beyond := [token for token in target.tokenizer.tokens if token >= target.vocab_size]:
        yield Finding(
            "warning",
            f"The tokenizer of {target.name} has {len(beyond)} tokens beyond the model's {target.vocab_size}.",
            "Prompts that contain them will be refused.",
        )
