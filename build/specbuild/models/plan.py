"""A recipe with its checkpoints opened, its defaults filled in and its faults found, before any weights are fetched."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specserve.runtime.api.manifest import Role
from specserve.runtime.api.options import OPTIONS
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.record import Backend

from ..errors import Finding, RecipeError, listed
from ..recipe import Recipe
from ..store.cache import Cache
from .adapters import AdapterPlan, check_adapter, check_merge, plan_adapter, slot_bytes
from .chat import ChatPlan, check_chat
from .checkpoint import Checkpoint, open_source
from .heads import HeadPlan, check_head, check_implied_head, implied_head, plan_head, plan_mtp, with_draft_length
from .heads.recognition import open_head, refuse_head_as_target
from .model_plan import ModelPlan
from .pair import Pair

__all__ = ["ModelPlan", "Plan", "Role", "check_plan", "check_weight_files", "generation_defaults", "make_plan"]

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_DEFAULT_MAX_SEQ_LEN = 4096


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    target: ModelPlan
    draft: ModelPlan | None
    head: HeadPlan | None = None  # The recipe's `draft` is a model or a head, so a plan never has both.
    adapters: tuple[AdapterPlan, ...] = ()

    @property
    def models(self) -> list[ModelPlan]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def separate_head(self) -> HeadPlan | None:
        """The head, if it has a folder apart from the target's. In process, one that was inside the target has too."""
        return self.head if self.head and (self.head.has_files or BACKENDS[self.recipe.backend].in_process) else None

    @property
    def drafter(self) -> str | None:
        """The method by which the recipe asks to draft, if any."""
        if self.head:
            return self.head.method
        if self.draft:
            return "model"
        return "lookup" if self.recipe.speculation.prompt_lookup else None

    @property
    def adapter_bytes(self) -> float:
        """What the adapters take on each GPU, at most. A step can use no more of them than it has requests."""
        slots = min(len(self.adapters), self.recipe.limits.max_batch_size)
        return slots and slots * slot_bytes(self.target.checkpoint, max(each.rank for each in self.adapters))

    @cached_property
    def chat(self) -> ChatPlan:
        return ChatPlan(self.target.checkpoint, self.recipe.chat)

    @cached_property
    def pair(self) -> Pair | None:
        return Pair(self.target.checkpoint, self.draft.checkpoint) if self.draft else None

    @property
    def draft_chat(self) -> ChatPlan | None:
        """The draft model's own chat template and tokenizer, if it cannot read the target's tokens."""
        return self.pair.draft_chat if self.pair and self.pair.is_bridged else None

    def chat_for(self, model: ModelPlan) -> ChatPlan:
        """The template and the tokenizer with which this model's prompts are made."""
        return self.draft_chat if model.role == "draft" and self.draft_chat else self.chat


def make_plan(recipe: Recipe, cache: Cache) -> Plan:
    target = draft = head = None
    problems, pickles = [], BACKENDS[recipe.backend].loads_with_transformers
    try:
        source = open_source(recipe.target, cache)
        refuse_head_as_target(source)
        target = _model_plan("target", recipe, Checkpoint(source, cache, recipe.target.trust_remote_code, pickles))
    except RecipeError as error:
        problems.append(f"target: {error}")
    try:
        if (spec := recipe.draft) and not spec.model:
            head = plan_mtp(spec, target) if target else None
        elif spec and (found := open_head(source := open_source(spec, cache), spec.method)):
            head = plan_head(spec, found, target) if target else None
        elif spec:
            draft = _model_plan("draft", recipe, Checkpoint(source, cache, spec.trust_remote_code, pickles), target)
        elif target:
            head = implied_head(recipe, target)
    except RecipeError as error:
        problems.append(f"draft: {error}")
    adapters = []
    for name, named in recipe.adapters.items():
        try:
            adapters.append(plan_adapter(name, named, cache))
        except RecipeError as error:
            problems.append(f"adapters.{name}: {error}")
    if problems or target is None:
        raise RecipeError(listed(problems))
    return Plan(with_draft_length(recipe, head) if head else recipe, target, draft, head, tuple(adapters))


def _model_plan(role: Role, recipe: Recipe, checkpoint: Checkpoint, target: ModelPlan | None = None) -> ModelPlan:
    spec, context = getattr(recipe, role), checkpoint.context_length or _DEFAULT_MAX_SEQ_LEN
    if target:
        length = min(target.max_seq_len, spec.max_seq_len or context)
    else:
        length = recipe.limits.max_seq_len or spec.max_seq_len or min(context, _DEFAULT_MAX_SEQ_LEN)
    quantization = spec.quantization or (BACKENDS[recipe.backend].draft_quantization if target else "none")
    if quantization == "none" and checkpoint.quantization:
        quantization = checkpoint.quantization.name
    return ModelPlan(role, spec, checkpoint, quantization, length)


def check_plan(plan: Plan) -> Iterator[Finding]:
    """The findings that apply to a plan on any backend."""
    backend = BACKENDS[plan.recipe.backend]
    if plan.draft and "model" not in backend.draft_methods:
        yield Finding("error", f"The {backend.name} backend runs no draft model.", "Remove `draft`.")
    if plan.pair:
        yield from plan.pair.check(backend)
    if plan.head:
        yield from check_head(plan.head, plan.target, plan.recipe)
    yield from check_implied_head(plan.recipe, plan.target)
    for model in plan.models:
        yield from check_merge(model, backend)
    for adapter in plan.adapters:
        yield from check_adapter(adapter, plan.target, plan.recipe.model_name)
    yield from _check_lengths(plan)
    yield from _check_text(plan.target.checkpoint, plan.chat.end_ids)
    yield from check_chat(plan.chat)
    yield from _check_generation_defaults(plan.target.checkpoint, backend)
    if plan.recipe.model_name == "tensorrt_llm_bls" and "sampling_defaults" not in plan.recipe.model_fields_set:
        yield Finding(
            "note",
            "TensorRT-LLM's clients expect a request with neither top_k nor top_p to be greedy, "
            "and here it is sampled at its temperature.",
            "For their rule, set `sampling_defaults: tensorrt_llm`.",
        )


def check_weight_files(model: ModelPlan | HeadPlan) -> Iterator[Finding]:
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
    if (draft := plan.draft or plan.head) and draft.max_seq_len < plan.target.max_seq_len:
        kind = "head" if plan.head else "draft model"
        yield Finding("note", f"Past {draft.max_seq_len} tokens, a request goes on without the {kind}.")


def _check_text(target: Checkpoint, end_ids: list[int]) -> Iterator[Finding]:
    if not end_ids:
        yield Finding(
            "warning",
            f"{target.name} names no end token, so every answer will run to max_tokens or the end of the context.",
            "Set eos_token_id in its generation_config.json.",
        )
    if beyond := [token for token in target.tokenizer.tokens if token >= target.vocab_size]:
        yield Finding(
            "warning",
            f"The tokenizer of {target.name} has {len(beyond)} tokens beyond the model's {target.vocab_size}.",
            "Prompts that contain them will be refused.",
        )


def generation_defaults(checkpoint: Checkpoint, backend: Backend) -> dict[str, float]:
    """The OpenAI routes' defaults: those settings of generation_config.json that the backend always accepts."""
    return {
        name: value
        for name, value in _sampling_settings(checkpoint).items()
        if name in backend.options and name not in backend.doubtful_options and not OPTIONS[name].type.fault(value)
    }


def _check_generation_defaults(checkpoint: Checkpoint, backend: Backend) -> Iterator[Finding]:
    stated, used = _sampling_settings(checkpoint), generation_defaults(checkpoint, backend)
    if used:
        yield Finding("note", f"The OpenAI routes will default to {_settings_text(used)}, from generation_config.json.")
    if unused := {name: value for name, value in stated.items() if name not in used and value != OPTIONS[name].default}:
        yield Finding(
            "note",
            f"generation_config.json also has {_settings_text(unused)}, "
            f"which the {backend.name} backend may refuse, so it is no default.",
        )


def _sampling_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.read_json("generation_config.json")
    stated = {name: config[name] for name in _SAMPLING_KEYS if config.get(name) is not None}
    return stated | {"temperature": 0} if config.get("do_sample") is False else stated


def _settings_text(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value!r}" for name, value in values.items())
