"""A recipe's `chat` section."""

import json
import os
import re
from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from specserve.cli.text_files import read_text, without_fence
from specserve.runtime.api.files import parse_json
from specserve.runtime.text.formats import REASONING_FORMATS, RESERVED_VARIABLES, TOOL_FORMATS

from .sections import Section, beside_recipe

if TYPE_CHECKING:
    ToolFormatName = str
    ReasoningFormatName = str
else:
    ToolFormatName = Literal[("auto", "none", *TOOL_FORMATS)]
    ReasoningFormatName = Literal[("auto", "none", *REASONING_FORMATS)]

_MAX_TEMPLATE_BYTES = 2**18
_JINJA = re.compile(r"\{[{%]")


class Chat(Section):
    model_config = ConfigDict(str_strip_whitespace=False)  # A template's last space is part of the prompt.

    template: str | None = Field(default=None, description="A Jinja file beside the recipe, or the template itself.")
    template_kwargs: dict[str, Any] = Field(default={}, description="Defaults for the template's variables.")
    tool_format: ToolFormatName = Field(default="auto", description="How the model writes tool calls.")
    reasoning_format: ReasoningFormatName = Field(default="auto", description="How it marks its reasoning.")

    @field_validator("template")
    @classmethod
    def _read_template(cls, value: str | None, info: ValidationInfo) -> str | None:
        """Replace a file's name with its text, so that the recipe can be deployed without the file."""
        if value is None or _JINJA.search(value):
            return value
        path = beside_recipe(value.strip(), info)
        if not os.path.isfile(path):  # pathlib would raise for a name that is too long.
            raise ValueError(f"is neither a Jinja template nor a file (there is none at {path})")
        if path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise ValueError(f"has more than {_MAX_TEMPLATE_BYTES} bytes. Name a file that holds only the template")
        try:
            text = without_fence(read_text(path), keep_line_numbers=False)
            if path.suffix.lower() == ".json":  # such as a checkpoint's chat_template.json
                text = parse_json(text)["chat_template"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            why = getattr(error, "strerror", None) or repr(error)
            raise ValueError(f"cannot be read ({why}). Name a Jinja file, or JSON with a chat_template") from error
        if not isinstance(text, str) or not _JINJA.search(text):
            raise ValueError("holds no Jinja template. Name a file such as a checkpoint's chat_template.jinja")
        return text

    @field_validator("template_kwargs")
    @classmethod
    def _plain_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(value.keys() & set(RESERVED_VARIABLES)):
            raise ValueError(f"sets {reserved[0]}, which each request decides. Remove it")
        return dict(json.loads(json.dumps(value, default=str)))  # The manifest stores them as JSON.
