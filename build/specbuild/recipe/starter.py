"""A first recipe to edit, and the JSON Schema with which editors complete and check it."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from specserve.gpus import has_engines, tensorrt_llm_version
from specserve.runtime.backends import default_backend

from .loading import parse_recipe
from .schema import QUANTIZATIONS, ModelSpec, Recipe

SCHEMA_FILE = "specserve.schema.json"


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    keys = schema["$defs"]["ModelSpec"]["properties"]
    # What the loader also takes: one value for a list, and a commit that YAML would read as a number.
    for key, kinds in (("gpus", ["integer", "string"]), ("build_flags", ["string"]), ("revision", ["number"])):
        keys[key] = {"description": keys[key].pop("description"), "anyOf": [keys[key], {"type": kinds}]}
    keys["quantization"]["examples"] = sorted({name for names in QUANTIZATIONS.values() for name in names})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "specserve recipe"}


def schema_text() -> str:
    return json.dumps(recipe_schema(), indent=2) + "\n"


def starter_recipe(
    target: str, draft: str | None, backend: str | None, gpu: str | None, folder: Path, with_schema: bool
) -> str:
    """`folder` is where the recipe will be kept."""
    models = {role: {"model": model} for role, model in (("target", target), ("draft", draft)) if model is not None}
    recipe = parse_recipe({"backend": backend or _likely_backend(gpu), "gpu": gpu, **models})
    quantizations = QUANTIZATIONS[recipe.backend]
    lines = [
        *([f"# yaml-language-server: $schema={SCHEMA_FILE}"] if with_schema else []),
        "version: 1",
        f"name: {_scalar(recipe.model_name)}  # the model that clients call",
        f"backend: {recipe.backend}  # one of {', '.join(QUANTIZATIONS)}",
        *([f"gpu: {_scalar(recipe.gpu)}  # what to plan for"] if recipe.gpu else []),
        "target:",
        f"  model: {_located(recipe.target, target, folder)}",
        f"  # quantization: {quantizations[0]}  # one of {', '.join(quantizations)}",
    ]
    if recipe.draft and draft:
        lines += ["draft:  # it must share the target's tokenizer", f"  model: {_located(recipe.draft, draft, folder)}"]
    else:
        lines += ["# draft:  # without one, drafts are copied from the request's own text", "#   model: org/name"]
    lines += [
        "speculation:",
        f"  max_draft_tokens: {recipe.speculation.max_draft_tokens}  # `specserve tune` suggests one",
        "limits:",
        f"  max_batch_size: {recipe.limits.max_batch_size}  # requests that run at once",
        "  # max_seq_len: 4096  # prompt plus output",
    ]
    return "\n".join(lines) + "\n"


def _likely_backend(gpu: str | None) -> str:
    version = tensorrt_llm_version()
    return default_backend(gpu=bool(version or gpu), engines=not version or has_engines(version))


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
