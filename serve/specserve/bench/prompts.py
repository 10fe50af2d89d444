"""Reads prompts from plain text, CSV, JSON Lines or JSON."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..runtime.api.errors import InvalidRequest, SpecserveError, brief
from ..runtime.text.messages import check_messages
from ..textfile import read_text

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
        text = read_text(path.expanduser())
    except OSError as error:
        raise PromptFileError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if "\0" in text:
        raise PromptFileError(f"{path} is not a text file. Save it as CSV, JSON Lines or plain text.")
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
        except json.JSONDecodeError as error:
            raise PromptFileError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. Mend that line.") from error
        is_records = isinstance(value, list) and not all(isinstance(v, dict) and "role" in v for v in value)
        yield from ((line, record) for record in (value if is_records else [value]) if record != [])
        line += text.count("\n", start.start(), position)


def _table(text: str, path: Path) -> Records:
    csv.field_size_limit(2**30)
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        # Titles and Excel's "sep=" line may come before the header, and a title may be just "Prompts".
        headers = [i for i, (_, row) in enumerate(rows[:20]) if any(cell.lower() in _TEXT_KEYS for cell in row)]
        if headers:
            first = max(headers, key=lambda i: sum(map(bool, rows[i][1])))
            return _rows_below([cell.lower() for cell in rows[first][1]], rows[first + 1 :], delimiter, path)
    raise PromptFileError(
        f"{path} has no column named prompt, or has a quote that is never closed. "
        "Add a header row, or name the file .txt to have each line read as a prompt."
    )


def _rows_below(header: list[str], rows: list[tuple[int, list[str]]], delimiter: str, path: Path) -> Records:
    for line, row in rows:
        if any(row[len(header) :]):
            raise PromptFileError(
                f"{path}:{line}: {len(row)} cells under a header of {len(header)}. "
                f"Put a prompt that contains {delimiter!r} in double quotes."
            )
        if any(row) and [cell.lower() for cell in row] != header:
            yield line, dict(zip(header, row, strict=False))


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
            value = json.loads(value)
        if key == "turns" and isinstance(value, list) and value:
            value = value[0]
        is_chat = key == "messages" or (key == "prompt" and isinstance(value, list))
        messages = check_messages(value if is_chat else [{"role": "user", "content": value}])
    except (InvalidRequest, ValueError) as error:
        raise PromptFileError(f"{where}: {error}") from error
    if len(messages) > 1 and messages[-1]["role"] == "assistant":  # a training set's answer
        messages.pop()
    return Prompt(messages, str(fields.get("category", "all")).strip())
