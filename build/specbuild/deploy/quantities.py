"""Sizes as Kubernetes writes them."""

import math
import re

MIB, GIB = 2**20, 2**30

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)(k|Ki|[MGT]i?)", re.ASCII)


def bytes_in(size: str) -> float | None:
    """It is None for text that is not such a size. Kubernetes knows `k` and `Ki`, but not `K`."""
    if not (match := _SIZE.fullmatch(size)):
        return None
    base = 1024 if size.endswith("i") else 1000
    return float(float(match[1]) * base ** ("KMGT".index(match[2][0].upper()) + 1))


def in_gib(size: float) -> str:
    return f"{math.ceil(size / GIB)}Gi"
