"""Estimates the footprint for a manifest of release 0.1 or 0.2, which stored none."""

import math
from dataclasses import dataclass, replace

from specserve.runtime.api.manifest import EngineEntry, Footprint, Manifest, Role
from specserve.runtime.backends import backend_named


@dataclass(frozen=True)
class _Placement:
    """The keys that those releases' backends had among a model's settings."""

    device: str = "auto"
    gpus: list[int] | None = None
    dtype: str = "auto"


def with_footprint(manifest: Manifest) -> Manifest:
    if manifest.footprint:
        return manifest
    parts = [_estimate("target", manifest.target, manifest)]
    if manifest.draft:
        parts.append(_estimate("draft", manifest.draft, manifest))
    if manifest.head and manifest.head.path:
        size = _bytes_under(manifest.head.path, manifest)
        parts.append(Footprint("draft", parts[0].gpus, size, 0, 0, 0, files=size))
    return replace(manifest, footprint=parts)


def _estimate(role: Role, entry: EngineEntry, manifest: Manifest) -> Footprint:
    # A draft without settings of its own runs where the target does.
    place = (entry if entry.settings else manifest.target).settings_as(_Placement)
    size, is_cpu_engine = _bytes_under(entry.path, manifest), backend_named(manifest.backend).device == "cpu"
    if not (is_cpu_engine or place.device == "cpu"):
        gpus = entry.tensorrt.gpus if entry.tensorrt else place.gpus or [0]
        return Footprint(role, gpus, size / len(gpus), 0, 0, entry.max_seq_len, files=size)
    # On the CPU, a checkpoint's own 16-bit weights are widened to 32 bits.
    widening = 1 if is_cpu_engine or place.dtype in ("float16", "bfloat16") else 2
    # A manifest has no shapes. The KV cache of a token is near twice the square root of a model's size.
    return Footprint(role, [], size * widening, 0, int(2 * math.sqrt(size)) * widening, entry.max_seq_len, files=size)


def _bytes_under(path: str, manifest: Manifest) -> int:
    return sum(record["size"] for name, record in manifest.files.items() if name.startswith(f"{path}/"))
