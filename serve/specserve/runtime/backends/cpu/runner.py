"""The `cpu` backend's runner, on ONNX Runtime. `specbuild.backends.cpu.graph` writes the graph."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...engine.host_runner import HostRunner
from ...engine.lazy_array import LazyArray
from ...engine.runner import Segment
from ...engine.sampling import Logits
from ...engine.threads import thread_count

_CACHED_BINDINGS = 64


class OnnxRunner(HostRunner):
    def __init__(self, folder: Path, max_seq_len: int, slots: int, exact: bool) -> None:
        """With `exact`, a token's logits are the same bits whatever else shares its pass."""
        spec = json.loads((folder / "engine.json").read_text(encoding="utf-8"))
        self.vocab_size: int = spec["vocab_size"]
        self.max_seq_len = max_seq_len
        self.slots = slots
        self.kv_bytes_per_token: int = 2 * spec["layers"] * spec["kv_heads"] * spec["head_size"] * 4
        self._exact = exact
        self._session = _open_session(folder / "model.onnx")

        self._capacity = capacity = max_seq_len + 1  # room for attention's padding row
        shape = (slots, spec["kv_heads"], capacity, spec["head_size"])
        names = [f"{kind}.{layer}" for layer in range(spec["layers"]) for kind in ("key", "value")]
        self._kv = {name: LazyArray(shape) for name in names}
        angles = np.outer(np.arange(capacity, dtype=np.float32), np.array(spec["inv_freq"], np.float32))
        self._rotary = {"cos": np.cos(angles), "sin": np.sin(angles)}
        self._binding = functools.lru_cache(_CACHED_BINDINGS)(self._bind_slots)

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        # ONNX Runtime refuses a pass unless every slot in it has room for the widest segment, although it writes
        # only each segment's own rows. So sequences that are near their end go in a pass of their own.
        widest = max(segments, key=self._width)
        last_start = max(widest.start, self._capacity - self._width(widest))
        near_end = [segment for segment in segments if segment.start > last_start]
        if not near_end:
            return self._one_pass(segments)
        late = iter(self.forward(near_end))
        early = iter(self._one_pass([segment for segment in segments if segment.start <= last_start]))
        return [next(late if segment.start > last_start else early) for segment in segments]

    def copy_prefix(self, source: int, destination: int, length: int) -> None:
        for cache in self._kv.values():
            cache.array[destination, :, :length] = cache.array[source, :, :length]

    def release(self, slot: int) -> None:
        for cache in self._kv.values():
            cache.release(slot)

    def _one_pass(self, segments: Sequence[Segment]) -> list[Logits]:
        first = min(segment.slot for segment in segments)
        count = max(segment.slot for segment in segments) + 1 - first
        inputs = self._inputs(segments, first, count)
        logits = np.empty((len(inputs["logit_rows"]), self.vocab_size), np.float32)
        binding = self._binding(first, count)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits", *_described(logits))
        self._session.run_with_iobinding(binding)
        return np.split(logits, np.cumsum([segment.logit_rows for segment in segments[:-1]], dtype=int))

    def _width(self, segment: Segment) -> int:
        # ONNX Runtime's attention uses another kernel for a single row, or for one left over from a tile, and
        # that kernel rounds differently. Padding to an even number of rows avoids it.
        return len(segment.tokens) + (len(segment.tokens) % 2 if self._exact else 0)

    def _inputs(self, segments: Sequence[Segment], first: int, count: int) -> dict[str, NDArray[Any]]:
        """Lay the segments end to end for the linear layers, and one to a slot for attention."""
        widths = [self._width(segment) for segment in segments]
        spread = np.zeros((count, max(widths)), np.int64)
        queries, lengths = np.zeros(count, np.int32), np.ones(count, np.int32)
        tokens: list[int] = []
        collect: list[int] = []
        logit_rows: list[int] = []
        for segment, width in zip(segments, widths, strict=True):
            row, size = segment.slot - first, len(segment.tokens)
            spread[row, :size] = range(len(tokens), len(tokens) + size)
            spread[row, size:] = len(tokens)
            queries[row], lengths[row] = width, segment.start + width
            tokens.extend(segment.tokens)
            collect.extend(range(row * spread.shape[1], row * spread.shape[1] + size))
            logit_rows.extend(range(len(tokens) - segment.logit_rows, len(tokens)))
        return {
            "input_ids": np.array(tokens, np.int64),
            "spread_rows": spread,
            "collect_rows": np.array(collect, np.int64),
            "logit_rows": np.array(logit_rows, np.int64),
            "query_seqlens": queries,
            "seqlens_k": lengths - 1,
            "total_sequence_length": np.array(lengths.max(), np.int32),
        }

    def _bind_slots(self, first: int, count: int) -> Any:
        binding = self._session.io_binding()
        for name, table in self._rotary.items():
            binding.bind_input(name, *_described(table))
        for name, cache in self._kv.items():
            # Past and present share a buffer, so attention appends in place.
            buffer = _described(cache.array[first : first + count])
            binding.bind_input(f"past_{name}", *buffer)
            binding.bind_output(f"present_{name}", *buffer)
        return binding


def _described(array: NDArray[np.float32]) -> tuple[Any, ...]:
    return "cpu", 0, np.float32, array.shape, array.ctypes.data


def _open_session(path: Path) -> Any:
    runtime = _onnxruntime()
    options = runtime.SessionOptions()
    options.use_per_session_threads = False
    options.enable_mem_pattern = False  # Otherwise it keeps a memory plan for every shape of batch.
    options.log_severity_level = 3
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


@functools.cache
def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    # All sessions share one pool, because an idle pool spins for a while and would slow another.
    onnxruntime.set_global_thread_pool_sizes(thread_count(), 1)
    return onnxruntime
