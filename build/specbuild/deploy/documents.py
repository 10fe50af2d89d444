"""Kubernetes objects as YAML."""

import hashlib
import re
from typing import Any

import yaml

Object = dict[str, Any]


def to_yaml(objects: list[Object]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
            # Kubernetes reads more words as numbers and booleans than PyYAML does, such as 1e3 and y.
            risky = tag.endswith(":str") and re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", value)
            return super().represent_scalar(tag, value, "|" if "\n" in value else '"' if risky else style)

    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=120)


def digest(*values: object) -> str:
    """A suffix for the name of an object that cannot be changed."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]
