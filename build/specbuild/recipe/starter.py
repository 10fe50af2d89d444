"""What `init` writes: a first recipe, with a backend chosen for its models, and the JSON Schema for editors."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from specserve.cli.progress import say
from specserve.machine.packages import tensorrt_llm_version
from specserve.runtime.api.heads import HEAD_NAMES
from specserve.runtime.backends import BACKENDS, default_backend
from specserve.runtime.backends.llmapi import has_llm_api
from specserve.runtime.backends.tensorrt.hosting import has_engines

from . import parse_recipe
from .advice import head_advice, known_head, likely_method, likely_parameters, suits_a_head
from .schema import QUANTIZATIONS, ModelSpec, Recipe

SCHEMA_FILE = "specserve.schema.json"


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    section = schema["$defs"]["ModelSpec"]
    keys, mtp = section["properties"], {"properties": {"method": {"const": "mtp"}}, "required": ["method"]}
    section |= {"if": mtp, "else": {"required": section.pop("required")}}
    # The loader also accepts a single value for a list, and a commit that YAML would read as a number.
    for key, kinds in (("gpus", ["integer", "string"]), ("build_flags", ["string"]), ("revision", ["number"])):
        keys[key] = {"description": keys[key].pop("description"), "anyOf": [keys[key], {"type": kinds}]}
    keys["quantization"]["examples"] = sorted({name for names in QUANTIZATIONS.values() for name in names})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "specserve recipe"}


def schema_text() -> str:
    return json.dumps(recipe_schema(), indent=2) + "\n"


def starter_recipe(
    target: str,
    draft: str | None,
    backend: str | None,
    gpu: str | None,
    folder: Path,
    with_schema: bool,
    method: str | None = None,
    quantization: str | None = None,
) -> str:
    """`folder` is where the recipe will be kept."""
    chosen = backend or _likely_backend(gpu, method or likely_method(draft))
    if suits_a_head(chosen, likely_parameters(target)):
        head = known_head(target)
        if head and not (backend or draft or method or quantization) and _runs_here(head.backend):
            chosen, draft = head.backend, head.model
            say(
                f"Note: A target this small gains little from speculation on engines, so the recipe has the head "
                f"{draft} on the {chosen} backend. For engines, pass --backend tensorrt."
            )
        else:
            say(f"Note: {head_advice(target)}")
    models = {role: {"model": model} for role, model in (("target", target), ("draft", draft)) if model is not None}
    if quantization:
        models["target"]["quantization"] = quantization
    if method:
        models["draft"] = {**models.get("draft", {}), "method": method}
    recipe = parse_recipe({"backend": chosen, "gpu": gpu, **models})
    lines = [
        *([f"# yaml-language-server: $schema={SCHEMA_FILE}"] if with_schema else []),
        "version: 1",
        f"name: {_scalar(recipe.model_name)}  # the model that clients call",
        f"backend: {recipe.backend}  # one of {', '.join(QUANTIZATIONS)}",
        *([f"gpu: {_scalar(recipe.gpu)}  # what to plan for"] if recipe.gpu else []),
        "target:",
        f"  model: {_located(recipe.target, target, folder)}",
        _quantization_line(recipe),
    ]
    if recipe.draft:
        lines += ["draft:", *([f"  method: {method}"] if method else [])]
        lines += [f"  model: {_located(recipe.draft, draft, folder)}"] if draft else []
    else:
        lines += ["# draft:  # without one, drafts are copied from the request's own text", "#   model: org/name"]
    lines += [
        "  # A draft is a small model with the target's tokenizer, or a head that was trained for the target.",
        *(f"  # {name} heads run on {' and '.join(_backends_for(key))}." for key, name in HEAD_NAMES.items()),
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
    chosen = recipe.target.quantization or BACKENDS[recipe.backend].draft_quantization
    choices = ", ".join(QUANTIZATIONS[recipe.backend])
    return f"  quantization: {chosen}  # one of {choices}; only none gives the checkpoint's own answers"


def _likely_backend(gpu: str | None, method: str) -> str:
    version = tensorrt_llm_version()
    return backend_for(method, default_backend(gpu=bool(version or gpu), engines=not version or has_engines(version)))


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


def _backends_for(method: str) -> list[str]:
    return [name for name, backend in BACKENDS.items() if method in backend.draft_methods]


def backend_for(method: str, usual: str) -> str:
    """Return `usual` if it runs the method. Otherwise prefer an in-process backend, which runs on any machine."""
    able = _backends_for(method)
    return usual if usual in able else max(able, key=lambda name: BACKENDS[name].in_process)
