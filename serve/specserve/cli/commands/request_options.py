"""A command-line flag for each request option, made from its declaration."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from ...runtime.api.json_files import parse_json
from ...runtime.api.option_types import Json, Switch
from ...runtime.api.options import MAX_JSON_LENGTH, OPTIONS, Option
from ..text_files import NotText, json_fault, read_text, without_fence
from .options import Decorator, stacked

_MAX_FILE_BYTES = 4 * MAX_JSON_LENGTH


class TextOrFile(click.ParamType):  # type: ignore[type-arg]
    """A value is the text itself if it has a sign that such a text always has, and otherwise a file's name."""

    name = "text|file"

    def __init__(self, signs: str, words: Collection[str] = (), is_json: bool = False) -> None:
        self._signs, self._words, self._is_json = signs, words, is_json

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        path = os.path.expanduser(value)
        # Unlike pathlib's, this test takes a text that is too long for a name.
        if value in self._words or (any(sign in value for sign in self._signs) and not os.path.exists(path)):
            return str(value)
        try:
            if os.path.getsize(path) > _MAX_FILE_BYTES:
                self.fail(f"{value} has more than {_MAX_FILE_BYTES} bytes. Name a smaller file.", param, ctx)
            text = without_fence(read_text(Path(path)))
            if text.strip() in self._words:
                return text.strip()
            if self._is_json:
                parse_json(text)  # The option's own check would not name the file.
            return text
        except NotText as error:
            self.fail(f"Cannot read {value}: {error.strerror}.", param, ctx)
        except json.JSONDecodeError as error:
            self.fail(f"{value}:{error.lineno}: not valid JSON: {json_fault(error)}.", param, ctx)
        except ValueError as error:
            self.fail(f"Cannot read the JSON in {value}: {error}. Mend that file.", param, ctx)
        except OSError as error:
            choices = "".join(f"{word}, " for word in self._words)
            self.fail(f"Cannot read {value!r}: {error.strerror}. Give {choices}a file, or the text itself.", param, ctx)


def request_options(without: Collection[str] = ()) -> Decorator:
    return stacked(*(_flag(each) for name, each in OPTIONS.items() if not each.advanced and name not in without))


def _flag(option: Option) -> Decorator:
    flag, kind = option.name.replace("_", "-"), option.type
    if isinstance(kind, Switch):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=option.help)
    is_json, is_lark = isinstance(kind, Json), option.name == "grammar"
    reader = TextOrFile("{[" if is_json else ":", getattr(kind, "words", ()), is_json) if is_json or is_lark else None
    return click.option(
        f"--{flag}",
        type=reader or kind.python_type,
        multiple=bool(kind.max_items),
        callback=lambda _, __, value: None if value == () else value,  # A flag that is not given sets nothing.
        help=option.help,
    )
