"""What `init` writes: a first recipe, with a backend chosen for its models, and the JSON Schema for editors."""

import json
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from specserve.machine.nvml import visible_gpus
from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.api.heads import HEAD_NAMES
from specserve.runtime.backends import BACKENDS, backends_for, default_backend
from specserve.runtime.backends.llmapi import has_llm_api
from specserve.runtime.backends.record import Backend
from specserve.runtime.backends.tensorrt.hosting import has_engines
from specserve.runtime.backends.vllm import BACKEND as VLLM
from specserve.runtime.backends.vllm.hosting import vllm_python

from . import parse_recipe
from .advice import (
    SMALL_DRAFT,
    head_advice,
    known_head,
    likely_method,
    likely_parameters,
    suits_a_head,
    suits_a_small_draft,
)
from .schema import BUILT_IN_METHODS, QUANTIZATIONS, ModelSpec, Recipe

SCHEMA_FILE = "specserve.schema.json"
_PLACING = {
    "tensor_parallel": "the GPUs that share each layer",
    "pipeline_parallel": "the stages that the layers go into",
    "nodes": "the machines that hold them",
}


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    section = schema["$defs"]["ModelSpec"]
    keys, built_in = section["properties"], {"method": {"enum": list(BUILT_IN_METHODS)}}
    section |= {"if": {"properties": built_in, "required": ["method"]}, "else": {"required": section.pop("required")}}
    # The loader also accepts a single value for a list, and a commit that YAML would read as a number.
    for key, kinds in (("gpus", ["integer", "string"]), ("build_flags", ["string"]), ("revision", ["number"])):
        keys[key] = {"description": keys[key].pop("description"), "anyOf": [keys[key], {"type": kinds}]}
    keys["quantization"]["examples"] = sorted({name for names in QUANTIZATIONS.values() for name in names})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "specserve recipe"}


def schema_text() -> str:
    return json.dumps(recipe_schema(), indent=2) + "\n"


@dataclass(frozen=True)
class Choice:
    """The keys of a first recipe, with the models' names as they were typed."""

    backend: str
    target: dict[str, Any]
    draft: dict[str, Any] = field(default_factory=dict)
    gpu: str | None = None
    fast: bool = False  # Unless it names a quantization, it takes the backend's fast one.

    @property
    def recipe(self) -> dict[str, Any]:
        usual = BACKENDS[self.backend].draft_quantization if self.fast else None
        target = self.target | {"quantization": self.target.get("quantization") or usual}
        return {"backend": self.backend, "gpu": self.gpu, "target": target, "draft": self.draft or None}


def first_choice(
    target: str, draft: str | None, backend: str | None, gpu: str | None, method: str | None, quantization: str | None
) -> tuple[Choice, str]:
    """What suits this machine, judged by the models' names alone, and a note that goes with that choice."""
    chosen, note = backend or _likely_backend(gpu, method or likely_method(draft)), ""
    if suits_a_head(chosen, likely_parameters(target)):
        head, note = known_head(target), head_advice(target)
        if head and not (backend or draft or method or quantization) and _runs_here(head.backend):
            chosen, draft = head.backend, head.model
            note = (
                f"A target this small gains little from speculation on engines, so the recipe has the head "
                f"{draft} on the {chosen} backend. For engines, pass --backend tensorrt."
            )
    drafter = {key: value for key, value in (("method", method), ("model", draft)) if value is not None}
    choice = Choice(chosen, {"model": target, "quantization": quantization}, drafter, gpu)
    return replace(choice, backend=parse_recipe(choice.recipe).backend, fast=True), note


def starter_recipe(choice: Choice, folder: Path, with_schema: bool) -> str:
    """`folder` is where the recipe will be kept."""
    recipe, target, draft = parse_recipe(choice.recipe), choice.target["model"], choice.draft.get("model")
    method = choice.draft.get("method")
    lines = [
        *([f"# yaml-language-server: $schema={SCHEMA_FILE}"] if with_schema else []),
        "version: 1",
        f"name: {_scalar(recipe.model_name)}  # the model that clients call",
        f"backend: {recipe.backend}  # one of {', '.join(QUANTIZATIONS)}",
        *([f"gpu: {_scalar(recipe.gpu)}  # what to plan for"] if recipe.gpu else []),
        "target:",
        f"  model: {_located(recipe.target, target, folder)}",
        _quantization_line(recipe),
        *(f"  {key}: {choice.target[key]}  # {meaning}" for key, meaning in _PLACING.items() if key in choice.target),
    ]
    if recipe.draft:
        lines += ["draft:", *([f"  method: {method}"] if method else [])]
        lines += [f"  model: {_located(recipe.draft, draft, folder)}"] if draft else []
    else:
        example = SMALL_DRAFT if suits_a_small_draft(recipe.backend, likely_parameters(target)) else "org/name"
        own = ", or made by Qwen3.5's own head" * BACKENDS[recipe.backend].in_process
        lines += [
            f"# draft:  # without one, drafts are copied from the request's own text{own}",
            f"#   model: {example}",
        ]
    kind = "of any family" if BACKENDS[recipe.backend].plans_rounds else "with the target's tokenizer"
    lines += [
        f"  # A draft is a small model {kind}, or a head that was trained for the target.",
        *(f"  # {name} heads run on {', '.join(backends_for(key))}." for key, name in HEAD_NAMES.items()),
        *_speculation_lines(recipe),
        "limits:",
        f"  max_batch_size: {recipe.limits.max_batch_size}  # requests that run at once",
        "  # max_seq_len: 4096  # prompt plus output",
    ]
    return "\n".join(lines) + "\n"


def _speculation_lines(recipe: Recipe) -> list[str]:
    length = f"  # max_draft_tokens: {recipe.speculation.max_draft_tokens}  # `specserve tune` suggests one"
    if recipe.draft and not BACKENDS[recipe.backend].plans_rounds:  # Such a backend may lack lookup beside a draft.
        return ["# speculation:", length]
    return ["speculation:", length, "  prompt_lookup: true  # also draft by copying from the request's own text"]


def _quantization_line(recipe: Recipe) -> str:
    """Write out the backend's fast quantization, since a recipe that names none keeps the checkpoint's numbers."""
    chosen, choices = recipe.target.quantization, ", ".join(QUANTIZATIONS[recipe.backend])
    if not BACKENDS[recipe.backend].quantizes:
        return f"  quantization: {chosen}  # this backend does not quantize, but loads checkpoints that are quantized"
    return f"  quantization: {chosen}  # one of {choices}; only none gives the checkpoint's own answers"


def _likely_backend(gpu: str | None, method: str) -> str:
    version = tensorrt_llm_version()
    usual = default_backend(gpu=bool(version or gpu), engines=not version or has_engines(version))
    has_only_vllm = not version and visible_gpus() and vllm_python() != sys.executable
    return backend_for(method, VLLM.name if has_only_vllm else usual)


def backends_by_preference(has_gpu: bool) -> list[str]:
    """With a GPU the engines come first, and without one the backends that run anywhere.

    vLLM runs the most models, so it comes before TensorRT-LLM unless that is installed.
    """
    prefers_vllm = not has_llm_api(tensorrt_llm_version() or "")

    def drawbacks(backend: Backend) -> tuple[bool, ...]:
        return backend.in_process == has_gpu, (backend is VLLM) != prefers_vllm, backend.builds_engines

    return [backend.name for backend in sorted(BACKENDS.values(), key=drawbacks)]


def _runs_here(backend: str) -> bool:
    """A machine without TensorRT-LLM is only planning. One with an old release lacks the LLM API that we use."""
    version = tensorrt_llm_version()
    return not version or BACKENDS[backend].in_process or has_llm_api(version)


def _located(spec: ModelSpec, typed: str, folder: Path) -> str:
    """A folder that was typed relative to the working directory is written relative to the recipe."""
    if not spec.is_local or Path(typed).expanduser().is_absolute():
        return _scalar(spec.model)
    return _scalar(Path(os.path.relpath(Path(spec.model).resolve(), folder.resolve())).as_posix())


def _scalar(text: str) -> str:
    # The loader reads tabs and no-break spaces as layout, so they must be escaped.
    if not text.isprintable():
        return yaml.safe_dump(text, default_style='"', width=2**30).strip()
    return yaml.safe_dump({"key": text}, allow_unicode=True, width=2**30).removeprefix("key: ").strip()


def backend_for(method: str, usual: str) -> str:
    """Return `usual` if it runs the method. Otherwise prefer an in-process backend, which runs on any machine."""
    able = [name for name in backends_by_preference(has_gpu=False) if method in BACKENDS[name].draft_methods]
    return usual if usual in able else able[0]
