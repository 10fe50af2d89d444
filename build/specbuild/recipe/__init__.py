"""Loads and validates a recipe, and reports everything that is wrong with it at once."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from specserve.runtime.api.errors import brief

from ..errors import RecipeError, listed
from .document import Document, KeyPath, read_document
from .schema import BackendName, ModelSpec, Recipe
from .sections import ModelName, is_hub_id

__all__ = ["ModelName", "ModelSpec", "Recipe", "is_hub_id", "load_recipe", "parse_recipe"]


def load_recipe(
    path: Path, backend: str | None = None, gpu: str | None = None, elsewhere: Sequence[str] = ()
) -> Recipe:
    """Read a recipe file. `backend` and `gpu` take the place of the file's own.

    Paths within the `elsewhere` folders are on another machine, so they need not exist here.
    """
    path = path.expanduser()
    document = read_document(path)
    if not isinstance(document.data, dict):
        raise RecipeError(f"{path}:1: a recipe is a set of keys, starting with `backend:` and `target:`.")
    flags = {key: value for key, value in (("backend", backend), ("gpu", gpu)) if value}
    document.data |= flags
    document.lines |= {(key,): 0 for key in flags}  # Line 0 marks a value that is not from the file.
    return _validated(document, path.absolute().parent, path, elsewhere)


def parse_recipe(data: Mapping[str, Any], folder: Path | None = None) -> Recipe:
    """Validate a recipe given as data. Model folders are relative to `folder`, by default the current one."""
    return _validated(Document(dict(data)), folder or Path.cwd(), None)


def _validated(document: Document, folder: Path, file: Path | None, elsewhere: Sequence[str] = ()) -> Recipe:
    problems = list(document.problems)
    data = _without_blanks(document.data, Recipe)
    if isinstance(data.get("backend"), str):  # People write TensorRT and CPU.
        data["backend"] = data["backend"].lower()
    try:
        recipe = Recipe.model_validate(
            data, context={"folder": folder, "backend": data.get("backend"), "elsewhere": elsewhere}
        )
        if not problems:
            return recipe
    except ValidationError as error:
        problems += [(document.line_of(item["loc"]), _explained(item)) for item in error.errors()]
    raise RecipeError(listed(f"{file}:{line}: {text}" if file and line else text for line, text in sorted(problems)))


def _without_blanks(data: dict[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """Drop each known key that has no value, such as a section whose lines are commented out."""
    kept = {}
    for key, value in data.items():
        inner = _subsection(section, key)
        if value is not None or key not in section.model_fields:
            # The keys of `adapters` are the user's own names.
            has_known_keys = isinstance(value, dict) and key != "adapters"
            kept[key] = _without_blanks(value, inner) if inner and has_known_keys else value
    return kept


def _subsection(section: type[BaseModel], key: object) -> type[BaseModel] | None:
    if not isinstance(key, str) or key not in section.model_fields:
        return None
    return _section_in(section.model_fields[key].annotation)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _section_at(path: KeyPath) -> type[BaseModel]:
    section: type[BaseModel] = Recipe
    for key in path:
        section = _subsection(section, key) or section
    return section


def _explained(error: Mapping[str, Any]) -> str:
    path, value = error["loc"], brief(error["input"], 200)
    key = ".".join(map(str, path))
    if error["type"] == "extra_forbidden":
        return f"{key} is not a recipe key. {_suggestion(path)}"
    if error["type"] == "missing":
        if key == "backend":
            return f"backend is missing. Add it, as one of: {', '.join(get_args(BackendName))}."
        return f"{key} is missing. Add it. {_section_at(path[:-1]).model_fields[path[-1]].description}"
    if error["type"] == "model_type":
        fields = _section_at(path).model_fields
        first = max(fields, key=lambda name: fields[name].is_required())
        return f"{key} is {value}, but must be a section. Put its keys, such as `{first}:`, indented below it."
    if error["type"] == "value_error":
        return f"{key}: {value} {error['ctx']['error']}."
    return f"{key} is {value}, but {error['msg'].replace('Input should', 'must', 1)}."


def _suggestion(path: KeyPath) -> str:
    name = str(path[-1])
    if name.lower() in ("token", "hf_token"):
        return "Keep the token out of the recipe: set HF_TOKEN, or run `hf auth login`."
    siblings = list(_section_at(path[:-1]).model_fields)
    if near := difflib.get_close_matches(name.lower().replace("-", "_"), siblings, n=1, cutoff=0.75):
        return f"Did you mean {near[0]}?"
    homes = [key for key in Recipe.model_fields if (s := _subsection(Recipe, key)) and name in s.model_fields]
    if homes or name in Recipe.model_fields:
        return f"It belongs {'under ' + ' or '.join(homes) if homes else 'at the top level'}."
    nearest = difflib.get_close_matches(name, siblings, n=1, cutoff=0)[0]
    return f"The nearest is {nearest}; the keys here are {', '.join(siblings)}."
