"""Reads prompts from plain text, CSV, JSON Lines or JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..cli.text_files import json_fault, read_text, without_fence
from ..runtime.api.errors import InvalidRequest, SpecserveError, brief
from ..runtime.api.files import TOO_DEEP, checked_depth, parse_json
from ..runtime.text.chat.messages import check_messages
from .prompt_tables import PROMPT_COLUMNS, TableError, is_header, read_table

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_SYSTEM_FIELD = re.compile(r"(system|developer)(_?(prompt|message|instruction)s?)?")
# Data sets and request logs keep other parts of a prompt in these fields. We cannot know how to join them, so a
# record that has one is refused.
_OTHER_PART = re.compile(
    r"(instruction|input|context|passage|paragraph|document|article|background|examples|demonstration|few_?shot|choice"
    r"|option|prefix|suffix|conversation|dialog(ue)?|(chat_)?history|query|user(_?(prompt|message|input))?|message"
    r"|tool|function|image(_url)?|audio|video|chat_template(_kwargs)?|tool_choice|reasoning_effort)s?"
    r"(_?\d+|_[a-e]|_text)?"
)

Item = TypeVar("Item")
Records = Iterator[tuple[object, Any]]  # Each record comes with its place in the file, for error messages.


class PromptFileError(SpecserveError):
    exit_status = 2


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, Any]]
    category: str = "all"
    later_turns: tuple[str, ...] = ()  # the user's later messages, each sent after the model's answer to the last
    prediction: Any = None  # of the first answer. It is checked only if it is sent, as data sets use this name too.

    @property
    def text(self) -> str:
        """The prompt as raw text, for a request that skips the chat template."""
        return "\n\n".join(message["content"] for message in self.messages)


def read_prompts(path: Path = BUILT_IN) -> list[Prompt]:
    try:
        text = read_text(path.expanduser())
    except OSError as error:
        raise PromptFileError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    text = without_fence(re.sub("(?m)^\ufeff+", "", text))  # Joined files may each have a byte order mark.
    prompts = []
    for place, record in _records(text, path):
        try:
            prompts.append(_prompt(record))
        except (InvalidRequest, ValueError) as error:
            raise PromptFileError(f"{path}:{place}: {error}") from error
    if not prompts:
        raise PromptFileError(f"{path} holds no prompts. Put one on each line.")
    return prompts


def choose_prompts(path: Path | None, limit: int | None) -> list[Prompt]:
    return spread_evenly(read_prompts(path or BUILT_IN), limit)


def spread_evenly(items: list[Item], count: int | None) -> list[Item]:
    """Pick `count` items at even intervals, because the list is often sorted by category."""
    if count is None or count >= len(items):
        return items
    return [items[i * len(items) // count] for i in range(count)]


def with_later_turns(prompts: Iterable[Prompt], answer: Callable[[Prompt], str]) -> list[Prompt]:
    """Make a prompt of every turn. Each holds the conversation so far, with the answers that `answer` gives."""
    every = []
    for prompt in prompts:
        every.append(replace(prompt, later_turns=()))
        for turn in prompt.later_turns:
            exchange = [{"role": "assistant", "content": answer(every[-1])}, {"role": "user", "content": turn}]
            every.append(Prompt([*every[-1].messages, *exchange], prompt.category))
    return every


def _records(text: str, path: Path) -> Records:
    """Tell the format from the first lines as well as the suffix, since a .txt may be a table and a pipe has none."""
    suffix = path.suffix.lower()
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    top = [line for _, line in lines[:3]]
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'[\s[]*\{\s*"|\s*\[ *\n\s*"', text):
        yield from _json_values(text, path)
    elif suffix in (".csv", ".tsv") or any(map(is_header, top)):
        try:
            yield from read_table(text, "," if suffix == ".csv" else "\t")
        except TableError as error:
            raise PromptFileError(f"{path}:{error.line}: {error}") from error
    elif any(re.match(rf'\{{.*"({"|".join(PROMPT_COLUMNS)})" *:.*}}$', line) for line in top):  # JSON below a title
        yield from _json_values(text, path)
    else:
        yield from lines


def _json_values(text: str, path: Path) -> Records:
    """Read consecutive JSON values, whatever their line breaks. A top-level list is a list of records."""
    decoder, token = json.JSONDecoder(strict=False, object_pairs_hook=_unique), re.compile(r"[^\s,]")
    position, line = 0, 1
    while start := token.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
            checked_depth(value)
        except json.JSONDecodeError as error:
            raise PromptFileError(f"{path}:{error.lineno}: not valid JSON: {json_fault(error)}.") from error
        except (ValueError, RecursionError) as error:
            problem = error if isinstance(error, ValueError) else TOO_DEEP
            raise PromptFileError(f"{path}:{line}: cannot read this JSON: {problem}. Mend that line.") from None
        if isinstance(value, list) and not all(isinstance(each, dict) and "role" in each for each in value):
            yield from ((f"{line}: record {number}", record) for number, record in enumerate(value, 1))
        elif value != []:
            yield line, value
        line += text.count("\n", start.start(), position)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{brief(Counter(key for key, _ in pairs).most_common(1)[0][0])} is given twice")
    return fields


def _prompt(record: Any) -> Prompt:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = [
        (re.sub("[ -]", "_", name.strip().lower()), value)
        for name, value in record.items()
        if value not in (None, "", [], {})
    ]
    given = [(name, value) for column in PROMPT_COLUMNS for name, value in fields if name == column]
    if not given:
        raise ValueError(f"{brief(record)} has no prompt, messages or turns. Add one, or remove it.")
    messages, later_turns = _conversation(*given[0])
    for name, value in fields:
        is_system = _SYSTEM_FIELD.fullmatch(name)
        if not (is_system or name in PROMPT_COLUMNS or _OTHER_PART.fullmatch(name)) or (name, value) == given[0]:
            continue
        if any(value == each["content"] for each in messages if not is_system or each["role"] == "system"):
            continue  # It repeats a message, as the `prompt` beside `messages` does in many training sets.
        if not is_system or not isinstance(value, str) or messages[0]["role"] == "system":
            raise ValueError(
                f"{name} is {brief(value)}, which would not be sent with {given[0][0]}. "
                f"Make it part of {given[0][0]}, or rename or remove it if the model is not to see it."
            )
        messages[:0] = check_messages([{"role": "system", "content": value}])
    if len(messages) > 1 and messages[-1]["role"] == "assistant":  # This is a training set's answer.
        messages.pop()
    named = dict(fields)
    return Prompt(messages, str(named.get("category", "all")).strip(), later_turns, named.get("prediction"))


def _conversation(name: str, value: Any) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
    """The messages of a record's prompt field, and the user's later turns."""
    if name in ("messages", "turns") and isinstance(value, str):  # JSON inside a table's cell
        try:
            value = parse_json(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"{name} must be a JSON list: {json_fault(error)}.") from error
    if name == "messages" or (name == "prompt" and isinstance(value, list)):
        return check_messages(value), ()
    turns = value if name == "turns" and isinstance(value, list) and value else [value]
    if not all(isinstance(turn, str) for turn in turns):
        raise ValueError(f"{name} is {brief(value)}, but must be text in double quotes.")
    return check_messages([{"role": "user", "content": turn} for turn in turns])[:1], tuple(turns[1:])
