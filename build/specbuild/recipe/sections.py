"""What a recipe's sections share: their strictness, and how they name models and files."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from ..errors import GGUF
from .document import is_gguf

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# llama.cpp and Ollama name one file of a hub repository as ORG/NAME-GGUF:Q4_K_M.
_GGUF_NAME = re.compile(r"(?i)\.gguf(\?.*)?$|gguf:[\w.-]+$")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class NamesModel:
    """For a section that has a `model`. It declares no field, since the order of fields decides what validators see."""

    if TYPE_CHECKING:
        model: str

    @property
    def is_local(self) -> bool:
        return Path(self.model).is_absolute()

    @property
    def short_name(self) -> str:
        """The hub id, or the folder's name without this machine's path."""
        return Path(self.model).name if self.is_local else self.model


class ModelName(Section, NamesModel):
    """A checkpoint or an adapter. Its `model` alone may stand for the section."""

    model: str = Field(description="A Hugging Face hub id, or a folder relative to the recipe.")
    revision: str | None = Field(default=None, description="A branch, tag or commit of a hub model.")

    @field_validator("model")
    @classmethod
    def _find_model(cls, value: str, info: ValidationInfo) -> str:
        return found_model(value, info)

    @field_validator("revision")
    @classmethod
    def _revision_needs_hub(cls, value: str | None, info: ValidationInfo) -> str | None:
        return checked_revision(value, info)


def _as_section(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


NamedModel = Annotated[ModelName, BeforeValidator(_as_section, json_schema_input_type=str | ModelName)]


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def found_model(value: str, info: ValidationInfo) -> str:
    path = beside_recipe(value, info)
    if value and os.path.isdir(path):
        return str(path.absolute())
    if _GGUF_NAME.search(value) or is_gguf(path):
        raise ValueError(f"is a GGUF file. {GGUF}")
    if value and is_elsewhere(path, info):
        return str(path.absolute())
    if value and os.path.exists(path):
        raise ValueError("is a file. Name the checkpoint's folder, which holds config.json")
    if not is_hub_id(value):
        raise ValueError(f"is neither a hub id, such as org/name, nor a folder (there is none at {path})")
    return value


def checked_revision(value: str | None, info: ValidationInfo) -> str | None:
    if value and Path(info.data.get("model", "")).is_absolute():
        raise ValueError("applies only to a hub model, and this one is a folder. Remove it")
    return value


def context_of(info: ValidationInfo) -> dict[str, Any]:
    return info.context or {}


def beside_recipe(path: str, info: ValidationInfo) -> Path:
    return Path(context_of(info).get("folder", Path.cwd())) / os.path.expanduser(path)


def is_elsewhere(path: Path, info: ValidationInfo) -> bool:
    return any(path.is_relative_to(folder) for folder in context_of(info).get("elsewhere", ()))
