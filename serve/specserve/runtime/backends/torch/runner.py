"""The transformers runner: batched forward passes of any of its models, over sequences of different lengths."""

import inspect
import itertools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache

from ...api.manifest import EngineEntry
from ...engine.resources import cache_address_space
from ...engine.runner import NOT_FINITE, Output, Segment, pages_for
from ...engine.sampling import HostRunner, Logits, with_a_row
from . import TorchSettings, compiling, recurrent_obstacle
from .attention import IN_PLACE
from .cache import PAGE, KvStore, Placement
from .checkpoint import CACHE_ARGUMENTS, ModelError, load_causal_lm
from .device import device_for
from .fallback import DeviceSampler, RollbackTrial, try_sampler
from .heads import Span
from .recurrent import RecurrentStates
from .taps import Taps

_COMPILED_WIDTH = 64  # A wider pass is a prefill, where arithmetic outweighs the launches that compiling saves.
_SPARSEST = 4  # A batch that is spread over more slots than this for each of its rows is cheaper to copy than to read.
_TAPS = (-1, 0)  # Hidden states are cached as if they were the keys of one more layer, with a head for each tap.


class TorchRunner(HostRunner):
    page_size = PAGE
    shares_pages = False  # Each running sequence lies in a row of its own.

    def __init__(self, folder: Path, entry: EngineEntry, slots: int, taps: Sequence[int] = ()) -> None:
        self._lm, self.taps = load_causal_lm(folder, entry), taps
        self._name = f"{entry.model} ({type(self._lm).__name__})"
        self._layers = self._lm.config.get_text_config(decoder=True).num_hidden_layers
        self._accepts = set(inspect.signature(self._lm.forward).parameters)
        self._cache_argument = next(filter(self._accepts.__contains__, CACHE_ARGUMENTS), CACHE_ARGUMENTS[-1])
        settings = entry.settings_as(TorchSettings)
        self.on_gpu = self.bucketing = self._lm.device.type == "cuda"
        self.vocab_size, self.max_seq_len = entry.vocab_size, entry.max_seq_len
        self._compiled: Any = None
        self._sampler: DeviceSampler | None = None
        self.reads_in_place = False
        self._taps = Taps(self._lm, self._name, self._layers, taps) if taps else None
        # Until its first passes show otherwise, a model may have layers of both kinds.
        self._states, self._is_recurrent, self._attends = RecurrentStates(), not recurrent_obstacle(), True
        self._make_cache(slots, settings.kv_tokens)
        # A model that counts positions for itself cannot be padded, so its sequences run one at a time.
        self.batches = False
        with suppress(RuntimeError):  # Some models, such as GPT-NeoX-Japanese, fail on a padded batch.
            self.batches = ("position_ids" in self._accepts or not self._attends) and self._agrees(self._batched)
        # Most hybrids, such as Qwen3.5, use transformers' attention interface without saying so.
        is_hybrid = self._is_recurrent and self._attends and self._lm.config._attn_implementation == "sdpa"
        if self.batches and (is_hybrid or getattr(self._lm, "_supports_attention_backend", False)):
            self._try_reading_in_place()
        if settings.compile:
            self._compile()
        if self.on_gpu:
            self.sample_on_device()

    def sample_on_device(self) -> None:
        self._sampler = try_sampler(device_for(self._lm.device), self, self._name)

    @property
    def tables(self) -> tuple[Any, Any]:
        return self._lm.get_input_embeddings().weight, self._lm.get_output_embeddings().weight

    @property
    def embedding_scale(self) -> float:
        return float(getattr(self._lm.get_input_embeddings(), "embed_scale", 1))

    def hidden_states(self, spans: Sequence[Span]) -> Any:
        return torch.cat([self._store.read(_TAPS, *span) for span in spans])

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        """A batch is padded to its widest segment, so a prefill chunk is computed apart from the decode rows.

        A batch also reads past the ends of its shorter sequences, where a NaN in another request's page would survive
        the mask. So a segment whose logits are not finite is computed again alone, as is one that has no logits.
        """
        batch = [segment for segment in segments if segment.logit_rows and not segment.is_prefill]
        outputs = {}
        with self._states.undoable() as undo:
            for segment, output in zip(batch, self._sampled(batch) if batch else (), strict=True):
                if len(batch) == 1 or not any(row and row.token == NOT_FINITE for row in output.rows):
                    outputs[segment.slot] = output
                else:
                    undo(segment.slot)
            return [outputs.get(segment.slot) or self._sampled([segment])[0] for segment in segments]

    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        edges = np.cumsum([segment.logit_rows for segment in segments[:-1]], dtype=int)
        return np.split(self._to_numpy(self._logits(segments)), edges)

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._store.copy_pages(sources, destinations)

    def save_state(self, slot: int, place: int) -> None:
        self._states.save(slot, place)

    def load_state(self, slot: int, place: int, length: int) -> None:
        self._states.load(slot, place, length)

    def _sampled(self, segments: Sequence[Segment]) -> list[Output]:
        if not segments[0].logit_rows:  # It is alone, and only its keys and values are wanted.
            self._logits([with_a_row(segments[0])])
            return [Output([])]
        if self._sampler is None:
            return super().run(segments)
        logits = self._logits(segments)
        # The kernels were compiled for float32 at the start. A model on several GPUs ends on its last one.
        return self._sampler(segments, logits[:, : self.vocab_size].to(self._lm.device, torch.float32))

    def _logits(self, segments: Sequence[Segment]) -> Any:
        """The rows of all the segments, on the model's device."""
        compiled = self._compiled and max(len(segment.tokens) for segment in segments) <= _COMPILED_WIDTH
        with torch.no_grad():
            if compiled or (self.batches and len(segments) > 1):
                return self._batched(segments, bool(compiled))
            return self._in_turn(segments)

    def _in_turn(self, segments: Sequence[Segment]) -> Any:
        logits = []
        for asked in segments:
            with self._advancing([asked]) as (segment,):
                logits.append(self._alone(segment))
        return torch.cat(logits)

    def _advancing(self, segments: Sequence[Segment]) -> AbstractContextManager[Sequence[Segment]]:
        return self._states.advancing(segments) if self._is_recurrent else nullcontext(segments)

    def _alone(self, segment: Segment) -> Any:
        self._arrange(segment)
        input_ids = torch.tensor([segment.tokens], device=self._lm.device)
        options: dict[str, Any] = {"logits_to_keep": segment.logit_rows} if "logits_to_keep" in self._accepts else {}
        if self._is_recurrent and "position_ids" in self._accepts:  # Bamba would count from 0 in every pass.
            options["position_ids"] = torch.arange(segment.start, segment.end, device=input_ids.device)[None]
        placement, mask = Placement(segment.start, segment.slot), input_ids.new_ones(1, segment.end)
        output = self._call(placement, input_ids=input_ids, attention_mask=mask, **options)
        return output.logits[0, -segment.logit_rows :]

    def _batched(self, segments: Sequence[Segment], compiled: bool = False) -> Any:
        if self._is_recurrent and not self._states.can_batch(segments):
            return self._in_turn(segments)
        with self._advancing(segments) as extended:
            return self._padded(extended, compiled)

    def _padded(self, segments: Sequence[Segment], compiled: bool) -> Any:
        """Each row is [padding, cached, new, padding], so that all the new tokens start in one column."""
        shape = len(segments), max(segment.start for segment in segments), max(len(s.tokens) for s in segments)
        rows, past, width = compiling.bucketed(*shape) if compiled and self.bucketing else shape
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
            real[:, past:] & (np.arange(rows) < len(segments))[:, None], reads[:, past:], self._store.padding
        )
        tokens = np.array([[*s.tokens, *[0] * (width - len(s.tokens))] for s in padded])
        arrays = [tokens, reads[:, past:], real, slots, writes, reads]
        # A compiled step must read the same slots every time.
        first, end = (0, self.slots) if compiled else (int(slots.min()), int(slots.max()) + 1)
        if self.reads_in_place and rows > 1 and (compiled or end - first <= _SPARSEST * rows):
            owners = np.zeros(end - first, int)
            owners[slots[: len(segments), 0] - first] = range(len(segments))
            positions = np.arange(min(past + width, self.max_seq_len, self._store.padding))
            arrays += owners, np.minimum(positions + past - starts[owners], past + width)
        for segment in segments:
            self._arrange(segment)
        # Copied, since a compiled graph is tied to its inputs' strides too.
        tensors = [torch.from_numpy(np.array(array, np.int64, order="C")).to(self._lm.device) for array in arrays]
        logits = self._compiled(*tensors) if compiled else self._step(*tensors, first=first)
        wanted = [
            (row, column)
            for row, s in enumerate(segments)
            for column in range(len(s.tokens) - s.logit_rows, len(s.tokens))
        ]
        return logits[[row for row, _ in wanted], [column for _, column in wanted]]

    def _arrange(self, segment: Segment) -> None:
        self._store.arrange(segment.slot, segment.table(PAGE))

    def _step(self, tokens: Any, positions: Any, mask: Any, *places: Any, first: int = 0) -> Any:
        placement = Placement(mask.shape[1] - tokens.shape[1], first, *places)
        return self._call(placement, input_ids=tokens, position_ids=positions, attention_mask=mask).logits

    def _call(self, placement: Placement, **inputs: Any) -> Any:
        layers = self._store.as_layers(self._layers, placement)
        inputs[self._cache_argument] = self._states.as_cache(layers) if self._is_recurrent else Cache(layers=layers)
        if not self._attends:  # Such a model takes a mask of the new tokens alone, and padding after them needs none.
            del inputs["attention_mask"]
        if self.reads_in_place:
            inputs["placement"] = placement  # A model hands arguments that it does not know on to its attention.
        output = self._lm(**inputs, use_cache=True)
        if self._taps:
            self._store.write(_TAPS, self._taps.take(), placement)
        return output

    def _to_numpy(self, logits: Any) -> Logits:
        return np.asarray(logits[:, : self.vocab_size].float().cpu().numpy())

    def _try_reading_in_place(self) -> None:
        """It stays off for a model that does more with the cached keys than hand them to its attention."""
        usual = self._lm.config._attn_implementation
        with suppress(Exception):
            self._lm.set_attn_implementation(IN_PLACE[usual])
            self.reads_in_place = True
            if self._agrees(self._batched) and self._agrees(self._in_turn):
                return
        self._lm.set_attn_implementation(usual)
        self.reads_in_place = False

    def _make_cache(self, slots: int, kv_tokens: int | None) -> None:
        """Make the KV cache, and prove that the model uses it and that it can be rolled back."""
        way_out = "Speculation needs that. `specserve check` names the backends that can serve it."
        if obstacle := recurrent_obstacle():
            way_out += f" If it has recurrent layers, {obstacle}."
        try:
            self._size_cache(slots, kv_tokens)
            self._agrees = RollbackTrial(self._lm, self.vocab_size, self.max_seq_len, self.slots)
            is_known = self._is_recurrent or (self._attends and not getattr(self._lm, "_is_stateful", False))
            sound = is_known and self._agrees(self._in_turn)
        except (torch.OutOfMemoryError, MemoryError, OSError) as error:
            raise ModelError(
                f"The KV cache of {self._name} does not fit. Lower limits.max_batch_size or max_seq_len."
            ) from error
        except Exception as error:
            raise ModelError(f"The cache of {self._name} cannot be rolled back ({error!r}). {way_out}") from error
        if not sound:
            raise ModelError(f"The cache of {self._name} cannot be rolled back. {way_out}")

    def _size_cache(self, slots: int, kv_tokens: int | None) -> None:
        """A slot takes a full-length row, so a short plan or a `ulimit -v` allows fewer slots."""
        self._store = KvStore(slots=1, width=1)
        with torch.no_grad():
            self._in_turn([Segment(0, 0, [0], 1)])  # Only a pass shows what the model caches.
            self._attends = bool(self._store.buffers.keys() - {_TAPS})
            self.state_bytes = self._states.measure(self._in_turn) if self._is_recurrent else 0
        self._is_recurrent = bool(self.state_bytes)
        self.kv_bytes_per_token = max(self._store.bytes_per_token, 1)
        room = kv_tokens or (sys.maxsize if self.on_gpu else cache_address_space() // self.kv_bytes_per_token)
        self.slots = max(1, min(slots, room // self.max_seq_len))
        width = pages_for(self.max_seq_len if self.on_gpu else max(1, min(self.max_seq_len, room)), PAGE)
        self._store, self.pages = KvStore(self.slots, width), self.slots * width

    def _compile(self) -> None:
        if self._is_recurrent:
            raise ModelError(f"{self._name} has recurrent layers, which `compile` cannot take. Remove that key.")
        if not self.batches:
            raise ModelError(f"{self._name} takes no padded batch, which `compile` needs. Remove that key.")
        self._compiled = compiling.compiled(self._step, self._store.buffers.values(), self.on_gpu)
        try:
            # One row and one token are compiled apart from several. No request should wait for that.
            for rows, width in itertools.product({1, min(2, self.slots)}, {1, min(3, self.max_seq_len - 1)}):
                start = min(5, self.max_seq_len - width)
                self.forward([Segment(slot, start, [0] * width, width, pages=[slot]) for slot in range(rows)])
            if self.on_gpu:  # a shape's first two passes record its graph, and must not be taken for its cost
                for width in 2 * [1, 2, 4, 8, 16]:
                    self.forward([Segment(0, 0, [0] * min(width, self.max_seq_len), 1)])
            sound = self._agrees(self._logits)
        except Exception as error:
            raise ModelError(
                f"torch.compile failed on {self._name}: {error}\nIt needs a C++ compiler; or remove `compile`."
            ) from error
        if not sound:
            raise ModelError(f"Compiled, {self._name} gives other logits. Remove `compile`.")
