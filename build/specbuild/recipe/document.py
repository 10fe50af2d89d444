"""A YAML file as plain data, with the line of every key."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from specserve.textfile import read_text

from ..errors import RecipeError

KeyPath = tuple[str | int, ...]

_MAX_NODES, _MAX_DEPTH = 10_000, 12  # anchors can make a small file expand without end
_UNTYPED = ("chat", "template_kwargs")  # No schema knows the types of a template's variables, so YAML's own apply.


@dataclass
class Document:
    """Scalars stay text, for the schema to convert: `revision: 0123456` must not become a number."""

    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[tuple[int, str]] = field(default_factory=list)

    def line_of(self, path: KeyPath) -> int:
        """The key's line, or that of the nearest section above it."""
        return next((self.lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.lines), 1)


def read_document(path: Path) -> Document:
    try:
        written = read_text(path)
    except OSError as error:
        raise RecipeError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    # YAML forbids tabs where editors put them, and web pages indent with no-break spaces.
    level = min(map(len, re.findall(r"(?m)^[ \xa0]+(?=\w)", written)), default=4)  # a tab is one level of this file's
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: " " * len(indent[0].expandtabs(level)), written)
    text = re.sub(r"(?m)(?<=:)[\t\xa0]+|[ \t\xa0]*\t[ \t]*(?=#|$)|[ \xa0]+$", " ", text)
    document = Document()
    try:
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(root)]
        if len(roots) > 1:
            raise yaml.MarkedYAMLError(None, None, "a second document; a file holds one recipe", roots[1].start_mark)
        document.data = _plain(roots[0], (), document) if roots else {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RecipeError(
            f"{path}:{line}: cannot read this YAML: {error.problem}. Check the indentation and the quotes."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise RecipeError(f"{path} is not a YAML text file: {error}") from error
    # A template's whitespace is part of the prompt, so it is taken from the file as written, if that can be read.
    with suppress(yaml.YAMLError, LookupError, TypeError):
        if text != written and "template" in document.data["chat"] and (root := yaml.compose(written, yaml.SafeLoader)):
            document.data["chat"]["template"] = _plain(root, (), Document())["chat"]["template"]
    return document


def _plain(node: yaml.Node, path: KeyPath, document: Document) -> Any:
    if len(path) > _MAX_DEPTH or len(document.lines) > _MAX_NODES:
        raise yaml.MarkedYAMLError(None, None, "it is too large or too deeply nested", node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else _typed(node) if path[:2] == _UNTYPED else node.value
    if isinstance(node, yaml.SequenceNode):
        document.lines.update({(*path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
        return [_plain(item, (*path, i), document) for i, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if key.tag == "tag:yaml.org,2002:merge":
            sources = _plain(value, (*path, name), document)
            for source in reversed(sources) if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise yaml.MarkedYAMLError(None, None, "<< must name a mapping", key.start_mark)
                merged |= source
            continue
        if name in own:
            first = document.lines[(*path, name)]
            document.problems.append((line, f"{name} is already set on line {first}. Keep one of them."))
        document.lines[(*path, name)] = line
        own[name] = _plain(value, (*path, name), document)
    return merged | own


def _typed(node: yaml.ScalarNode) -> Any:
    """A switch, or a number as JSON writes it. A date, a time of day and 007 stay text."""
    kind = node.tag.rpartition(":")[2]
    with suppress(KeyError, ValueError):
        if kind == "bool":
            return yaml.SafeLoader.bool_values[node.value.lower()]
        if kind in ("int", "float"):
            return json.loads(node.value)
    return node.value


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
