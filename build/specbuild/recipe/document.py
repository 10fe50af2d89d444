"""A YAML file as plain data, with the line of every key."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from specserve.cli.text_files import read_text, without_fence

from ..errors import GGUF, RecipeError

KeyPath = tuple[str | int, ...]

_MAX_BYTES = 2**21  # This leaves room for the longest chat template, which `deploy` writes into a recipe with escapes.
_MAX_NODES, _MAX_DEPTH = 10_000, 12  # Aliases can make a small file expand without end.
_INDENT = re.compile(r"(?m)^[ \xa0]+(?=\w)")
# Each alternative can match only at the start of a run of blanks, which keeps the search linear.
_SEPARATION = re.compile(r"(?m)(?:^|(?<=:))[ \t\xa0]+|(?<![ \t\xa0])[ \t\xa0]+(?=#|$)")
# No schema knows the types of a template's variables or of an engine's arguments, so YAML's own apply.
_UNTYPED = (("chat", "template_kwargs"), ("engine_args",))


@dataclass
class Document:
    """Scalars stay text, for the schema to convert: `revision: 0123456` must not become a number."""

    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[tuple[int, str]] = field(default_factory=list)

    def line_of(self, path: KeyPath) -> int:
        """The key's line, or that of the nearest section above it."""
        return next((self.lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.lines), 1)


def is_gguf(path: Path) -> bool:
    """Ollama keeps such files under their digests, so the content decides. A pipe is left unread."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return False


def read_document(path: Path) -> Document:
    if is_gguf(path) or path.suffix.lower() == ".gguf":
        raise RecipeError(f"{path} is a GGUF file, and not a recipe. {GGUF}, with `specserve init --target MODEL`.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise RecipeError(f"{path} has more than {_MAX_BYTES} bytes, which is too many for a recipe. Name another.")
        written = without_fence(read_text(path))
    except OSError as error:
        raise RecipeError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    text = _with_plain_spaces(written)
    try:
        document = _parsed(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = error.note or "Check the indentation and the quotes, and begin a title or a remark with #."
        raise RecipeError(f"{path}:{line}: cannot read this YAML: {error.problem}. {advice}") from error
    except yaml.YAMLError as error:
        raise RecipeError(f"{path} is not a YAML text file: {error}") from error
    if text != written and isinstance(document.data, dict) and isinstance(chat := document.data.get("chat"), dict):
        # Whitespace in these keys is part of the prompt, so they are taken from the file as written, if it parses.
        for key in chat.keys() & {"template", "template_kwargs"}:
            with suppress(yaml.YAMLError, LookupError, TypeError):
                if key == "template" or _is_respaced(chat[key], text, written):
                    chat[key] = _parsed(written).data["chat"][key] or chat[key]
            if _is_respaced(chat[key], text, written):
                problem = "has tabs or no-break spaces that may be indentation or text. Indent the recipe with spaces."
                document.problems.append((document.line_of(("chat", key)), f"chat.{key} {problem}"))
    return document


def _is_respaced(value: Any, text: str, written: str) -> bool:
    """Whether the value has a line in which `_with_plain_spaces` replaced a tab or a no-break space."""
    if isinstance(value, (dict, list)):
        return any(_is_respaced(each, text, written) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(line not in written and line in text for line in set(value.split("\n")))


def _with_plain_spaces(text: str) -> str:
    """Replace the tabs of editors and the no-break spaces of web pages, since YAML takes neither as indentation."""
    level = min(16, min(map(len, _INDENT.findall(text)), default=4))  # A tab is one level of this file's indentation.
    return _SEPARATION.sub(lambda blanks: " " * len(blanks[0].expandtabs(level)), text)


class _Loader(yaml.SafeLoader):
    def fetch_more_tokens(self) -> None:
        """Stop early, since the scanner slows down with depth and the composer recurses."""
        if self.flow_level + len(self.indents) > 2 * _MAX_DEPTH or self.tokens_taken > 5 * _MAX_NODES:
            raise _too_large(self.get_mark())
        super().fetch_more_tokens()


def _too_large(mark: Any) -> yaml.MarkedYAMLError:
    advice = f"A recipe has at most {_MAX_NODES} values in {_MAX_DEPTH} levels, with its aliases written out."
    return yaml.MarkedYAMLError(None, None, "it is too large or too deeply nested", mark, advice)


def _parsed(text: str) -> Document:
    roots = [root for root in yaml.compose_all(text, _Loader) if not _is_null(root)]
    if len(roots) > 1:
        raise yaml.MarkedYAMLError(None, None, "a second document", roots[1].start_mark, "A file holds one recipe.")
    document = Document()
    document.data = _plain(roots[0], (), document, Counter()) if roots else {}
    return document


def _plain(node: yaml.Node, path: KeyPath, document: Document, seen: Counter[str]) -> Any:
    seen.update(nodes=1, characters=len(node.value) + len(str(path[-1:])))
    if len(path) > _MAX_DEPTH or seen["nodes"] > _MAX_NODES or seen["characters"] > 2 * _MAX_BYTES:
        raise _too_large(node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        is_untyped = any(path[: len(section)] == section for section in _UNTYPED)
        return None if _is_null(node) else _typed(node) if is_untyped else node.value
    if isinstance(node, yaml.SequenceNode):
        document.lines.update({(*path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
        return [_plain(item, (*path, i), document, seen) for i, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            advice = "Put a value that begins with { or [ in quotes."
            raise yaml.MarkedYAMLError(None, None, "a key is a list or a mapping", key.start_mark, advice)
        name, line = key.value, key.start_mark.line + 1
        if key.tag == "tag:yaml.org,2002:merge":
            sources = _plain(value, (*path, name), document, seen)
            for source in reversed(sources) if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise yaml.MarkedYAMLError(None, None, "<< must name a mapping", key.start_mark)
                merged |= source
            continue
        if name in own:
            first = document.lines[(*path, name)]
            document.problems.append((line, f"{name} is already set on line {first}. Keep one of them."))
        document.lines[(*path, name)] = line
        own[name] = _plain(value, (*path, name), document, seen)
    return merged | own


def _typed(node: yaml.ScalarNode) -> Any:
    """Convert a boolean, or a number that is written as in JSON. A date, a time of day and 007 stay text."""
    kind = node.tag.rpartition(":")[2]
    with suppress(KeyError, ValueError):
        if kind == "bool":
            return yaml.SafeLoader.bool_values[node.value.lower()]
        if kind in ("int", "float"):
            return json.loads(node.value)
    return node.value


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
