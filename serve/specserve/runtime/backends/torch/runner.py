"""Batched forward passes of a transformers model, over sequences of different lengths."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...api.manifest import EngineEntry
from ...engine.host_runner import HostRunner, with_a_row
from ...engine.runner import Output, Segment
from ...engine.sampling import Logits, sample_rows
from . import TorchSettings
from .cache import KvStore, Placement
from .checkpoint import ModelError, load_causal_lm

_COMPILED_WIDTH = 64  # A wider pass is a prefill, where arithmetic outweighs the launches that compiling saves.
_SHORTEST_SPAN = 256
_TOLERANCE = 0.15  # as a share of the logits' spread; 16-bit rounding gives far less, and a lost context far more
# Older releases of torch record and replay CUDA graphs only on the first thread that uses them.
_GRAPH_THREAD = ThreadPoolExecutor(1, thread_name_prefix="graphs")


class TorchRunner(HostRunner):
    def __init__(self, folder: Path, entry: EngineEntry, slots: int) -> None:
        self._lm = load_causal_lm(folder, entry)
        self._name = f"{entry.model} ({type(self._lm).__name__})"
        self._layers = self._lm.config.get_text_config(decoder=True).num_hidden_layers
        self._accepts = set(inspect.signature(self._lm.forward).parameters)
        # Newer releases of transformers have renamed it.
        self._cache_argument = "cache" if "cache" in self._accepts else "past_key_values"
        self._store = KvStore(slots, entry.max_seq_len + 1)  # padding is written to the last position
        self._compiled: Any = None
        self.vocab_size, self.max_seq_len, self.slots = entry.vocab_size, entry.max_seq_len, slots
        self.on_gpu = self._lm.device.type == "cuda"
        self.bucketing = self.on_gpu
        self._check_rollback()
        self.kv_bytes_per_token = self._store.bytes_per_token
        # A model that counts positions for itself cannot be padded, so its sequences run one at a time.
        self.batches = "position_ids" in self._accepts and self._agrees(self._batched)
        if entry.settings_as(TorchSettings).compile:
            self._compile()

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        """A batch is padded to its widest segment, so a prefill chunk is computed apart from the decode rows."""
        decoding = [s for s in segments if not s.hidden_layers and not s.is_prefill]
        outputs = dict(zip((s.slot for s in decoding), super().run(decoding) if decoding else (), strict=True))
        for segment in segments:
            if segment.hidden_layers:
                outputs[segment.slot] = self._with_hidden_states(segment)
            elif segment.slot not in outputs:
                (outputs[segment.slot],) = super().run([segment])
        return [outputs[segment.slot] for segment in segments]

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        compiled = self._compiled and max(len(segment.tokens) for segment in segments) <= _COMPILED_WIDTH
        with torch.no_grad():
            if compiled or (self.batches and len(segments) > 1):
                return self._batched(segments, bool(compiled))
            return self._in_turn(segments)

    def copy_prefix(self, source: int, destination: int, length: int) -> None:
        self._store.copy_prefix(source, destination, length)

    def release(self, slot: int) -> None:
        self._store.release(slot)

    def _in_turn(self, segments: Sequence[Segment]) -> list[Logits]:
        return [self._alone(segment)[0] for segment in segments]

    def _alone(self, segment: Segment, **options: Any) -> tuple[Logits, Any]:
        """The segment's logits, and the model's whole output."""
        input_ids = torch.tensor([segment.tokens], device=self._lm.device)
        options |= {"logits_to_keep": segment.logit_rows} if "logits_to_keep" in self._accepts else {}
        placement, mask = Placement(segment.start, segment.slot), input_ids.new_ones(1, segment.end)
        output = self._call(placement, input_ids=input_ids, attention_mask=mask, **options)
        return self._to_numpy(output.logits[0, -segment.logit_rows :]), output

    def _with_hidden_states(self, segment: Segment) -> Output:
        """Each token's handle is a [layers, width] tensor that stays on the model's device."""
        with torch.no_grad():
            logits, output = self._alone(with_a_row(segment), output_hidden_states=True)
        states = [output.hidden_states[layer][0].to(self._lm.device) for layer in segment.hidden_layers]
        return Output(sample_rows(segment, logits), list(torch.stack(states, dim=1)))

    def _batched(self, segments: Sequence[Segment], compiled: bool = False) -> list[Logits]:
        """Each row is [padding, cached, new, padding], so that all the new tokens start in one column."""
        shape = len(segments), max(segment.start for segment in segments), max(len(s.tokens) for s in segments)
        rows, past, width = _bucketed(*shape) if compiled and self.bucketing else shape
        past = max(past, 2) if compiled else past  # sizes 0 and 1 would each be compiled anew
        padded = [*segments, *[segments[0]] * (rows - len(segments))]
        starts, sizes, slots = (
            np.array([[value] for value in values])
            for values in zip(*((s.start, len(s.tokens), s.slot) for s in padded), strict=True)
        )
        columns = np.arange(-past, width) + starts
        real = (columns >= 0) & (columns < starts + sizes)
        reads = np.clip(columns, 0, starts + sizes - 1)  # even a masked position must not hold a NaN
        writes = np.where(
            real[:, past:] & (np.arange(rows) < len(segments))[:, None], reads[:, past:], self.max_seq_len
        )
        tokens = np.array([[*s.tokens, *[0] * (width - len(s.tokens))] for s in padded])
        arrays = tokens, reads[:, past:], real, slots, writes, reads
        # Copied, since a compiled graph is tied to its inputs' strides too.
        tensors = [torch.from_numpy(np.array(array, np.int64, order="C")).to(self._lm.device) for array in arrays]
        logits = (self._compiled if compiled else self._step)(*tensors)
        wanted = [
            (row, column)
            for row, s in enumerate(segments)
            for column in range(len(s.tokens) - s.logit_rows, len(s.tokens))
        ]
        picked = self._to_numpy(logits[[row for row, _ in wanted], [column for _, column in wanted]])
        return np.split(picked, np.cumsum([segment.logit_rows for segment in segments[:-1]], dtype=int))

    def _step(self, tokens: Any, positions: Any, mask: Any, slots: Any, writes: Any, reads: Any) -> Any:
        placement = Placement(reads.shape[1] - tokens.shape[1], slots=slots, writes=writes, reads=reads)
        return self._call(placement, input_ids=tokens, position_ids=positions, attention_mask=mask).logits

    def _call(self, placement: Placement, **inputs: Any) -> Any:
        inputs[self._cache_argument] = self._store.as_cache(self._layers, placement)
        return self._lm(**inputs, use_cache=True)

    def _to_numpy(self, logits: Any) -> Logits:
        return np.asarray(logits[:, : self.vocab_size].float().cpu().numpy())

    def _check_rollback(self) -> None:
        way_out = "Speculation needs that. Choose a model with attention in every layer."
        try:
            sound = not getattr(self._lm, "_is_stateful", False) and self._agrees(self._in_turn) and self._store.buffers
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError(
                f"The KV cache of {self._name} does not fit. Lower limits.max_batch_size or max_seq_len."
            ) from error
        except Exception as error:
            raise ModelError(f"The cache of {self._name} cannot be rolled back ({error!r}). {way_out}") from error
        if not sound:
            raise ModelError(f"The cache of {self._name} cannot be rolled back. {way_out}")

    def _agrees(self, forward: Any) -> bool:
        """Whether passes that overwrite a wrong draft give the logits of one pass with no cache."""
        tokens = np.random.default_rng(0).integers(0, self.vocab_size, min(12, self.max_seq_len)).tolist()
        cuts = list(enumerate([len(tokens) * 2 // 3, len(tokens) // 3][: self.slots]))
        with torch.no_grad():
            expected = self._to_numpy(
                self._lm(input_ids=torch.tensor([tokens], device=self._lm.device), use_cache=False).logits[0]
            )
            forward([Segment(slot, 0, tokens[:cut] + tokens[cut:][::-1], 1) for slot, cut in cuts])
            found = forward([Segment(slot, cut, tokens[cut:], len(tokens) - cut) for slot, cut in cuts])
        errors = np.concatenate([rows - expected[cut:] for rows, (_, cut) in zip(found, cuts, strict=True)])
        return bool(errors.std(axis=1).mean() <= _TOLERANCE * expected.std(axis=1).mean())

    def _compile(self) -> None:
        if not self.batches:
            raise ModelError(f"{self._name} takes no padded batch, which `compile` needs. Remove that key.")
        for buffer in self._store.buffers.values():
            torch._dynamo.mark_static_address(buffer)  # A CUDA graph may write only to a static address.
        torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, 64)  # all models share it
        if not hasattr(torch.compiler, "is_exporting"):
            # torch 2.6 lacks this, and cannot trace transformers' fallback for it.
            torch.compiler.is_exporting = _never_exporting
        options = {"triton.cudagraphs": self.on_gpu}  # This is all that mode="reduce-overhead" would set.
        if torch.__version__ < "2.13" and not self.on_gpu:  # 2.6 writes invalid C++ for the mask's bounds check
            options["assert_indirect_indexing"] = False
        step = _GRAPH_THREAD.submit(torch.compile, self._step, options=options).result()
        self._compiled = functools.partial(_run_compiled, step)
        try:
            # One row and one token are compiled apart from several. No request should wait for that.
            for rows, width in itertools.product({1, min(2, self.slots)}, {1, min(3, self.max_seq_len - 1)}):
                self.forward(
                    [Segment(slot, min(5, self.max_seq_len - width), [0] * width, width) for slot in range(rows)]
                )
            if self.on_gpu:  # a shape's first two passes record its graph, and must not be taken for its cost
                for width in 2 * [1, 2, 4, 8, 16]:
                    self.forward([Segment(0, 0, [0] * min(width, self.max_seq_len), 1)])
            sound = self._agrees(self.forward)
        except Exception as error:
            raise ModelError(
                f"torch.compile failed on {self._name}: {error}\nIt needs a C++ compiler; or remove `compile`."
            ) from error
        if not sound:
            raise ModelError(f"Compiled, {self._name} gives other logits. Remove `compile`.")


def _run_compiled(step: Any, *tensors: Any) -> Any:
    def run() -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape) if size > 1])
        with torch.no_grad():
            return step(*tensors).clone()  # the next replay of any graph may overwrite the original

    return _GRAPH_THREAD.submit(run).result()


def _never_exporting() -> bool:
    return False


def _bucketed(rows: int, past: int, width: int) -> tuple[int, int, int]:
    """A CUDA graph is recorded for each shape, so keep them few."""
    return _power_of_two(rows), _power_of_two(max(past, _SHORTEST_SPAN)), _power_of_two(width)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
