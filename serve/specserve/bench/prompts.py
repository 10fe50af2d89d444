"""Reads prompts from plain text, CSV, JSON Lines or JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..runtime.api.errors import InvalidRequest, SpecserveError, brief
from ..runtime.api.json_files import TOO_DEEP, checked_depth, parse_json
from ..runtime.text.messages import check_messages
from ..textfile import read_text, without_fence
from .tables import TableError, read_table

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_TEXT_KEYS = ("messages", "turns", "prompt", "prompts", "question", "text")

Item = TypeVar("Item")
Records = Iterator[tuple[int, Any]]  # each with the line that it starts on


class PromptFileError(SpecserveError):
    exit_status = 2


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, Any]]
    category: str = "all"

    @property
    def text(self) -> str:
        """Without a chat template."""
        return "\n\n".join(message["content"] for message in self.messages)


def read_prompts(path: Path = BUILT_IN) -> list[Prompt]:
    try:
        text = without_fence(read_text(path.expanduser()))
    except OSError as error:
        raise PromptFileError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if "\0" in text:
        raise PromptFileError(
            f"{path} is not a text file, or is UTF-16 without a byte order mark. Save it as UTF-8 text."
        )
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        records = _table(text, path)
    elif suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        records = _json_values(text, path)
    else:
        records = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    prompts = [_prompt(record, f"{path}:{line}") for line, record in records]
    if not prompts:
        raise PromptFileError(f"{path} holds no prompts. Put one on each line.")
    return prompts


def choose_prompts(path: Path | None, limit: int | None) -> list[Prompt]:
    return spread_evenly(read_prompts(path or BUILT_IN), limit)


def spread_evenly(items: list[Item], count: int | None) -> list[Item]:
    """`count` items from all through the list, which is often sorted by category."""
    if count is None or count >= len(items):
        return items
    return [items[i * len(items) // count] for i in range(count)]


def _json_values(text: str, path: Path) -> Records:
    """Values one after another, on a line each or not. A list at the top is a list of records."""
    decoder, token = json.JSONDecoder(strict=False), re.compile(r"[^\s,]")
    position, line = 0, 1
    while start := token.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
            checked_depth(value)
        except json.JSONDecodeError as error:
            raise PromptFileError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. Mend that line.") from error
        except (ValueError, RecursionError) as error:
            problem = error if isinstance(error, ValueError) else TOO_DEEP
            raise PromptFileError(f"{path}:{line}: cannot read this JSON: {problem}. Mend that line.") from None
        is_records = isinstance(value, list) and not all(isinstance(v, dict) and "role" in v for v in value)
        yield from ((line, record) for record in (value if is_records else [value]) if record != [])
        line += text.count("\n", start.start(), position)


def _table(text: str, path: Path) -> Records:
    try:
        yield from read_table(text, path, _TEXT_KEYS)
    except TableError as error:
        raise PromptFileError(f"{path}:{error.line}: {error}") from error


def _prompt(record: Any, where: str) -> Prompt:
    if not isinstance(record, Mapping):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = {key.strip().lower(): value for key, value in record.items() if value not in (None, "")}
    key = next((key for key in _TEXT_KEYS if key in fields), None)
    if key is None:
        raise PromptFileError(f"{where}: {brief(record)} has no prompt, messages or turns. Add one, or remove it.")
    value = fields[key]
    try:
        if key in ("messages", "turns") and isinstance(value, str):  # JSON inside a table's cell
            value = parse_json(value)
        if key == "turns" and isinstance(value, list) and value:
            value = value[0]
        is_chat = key == "messages" or (key == "prompt" and isinstance(value, list))
        messages = check_messages(value if is_chat else [{"role": "user", "content": value}])
    except (InvalidRequest, ValueError) as error:
        raise PromptFileError(f"{where}: {error}") from error
    if len(messages) > 1 and messages[-1]["role"] == "assistant":  # a training set's answer
        messages.pop()
    return Prompt(messages, str(fields.get("category", "all")).strip())
