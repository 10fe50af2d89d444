"""The states of recurrent layers on the transformers runner, and how a rejected draft is kept out of them.

transformers gives such a layer two kinds of state. The first is the last inputs of a convolution. They are small, so
those of tentative entries are all kept, and a pass may start at any of them. The second is a memory, which can take as
much room as thousands of tokens of KV cache. It is kept only as it was after the absorbed entries, so the next pass
starts there, and computes the accepted tokens again ahead of its own.

No tensor is changed once it is stored. So saving a state copies no memory, and neither does undoing a pass.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.cache_utils import Cache

from ...engine.runner import Segment

Tensors = dict[tuple[int, int], Any]  # by the layer, and the state's number within it


@dataclass(frozen=True)
class _State:
    """One sequence's. Each tensor is a batch of one."""

    absorbed: int = 0
    tentative: Sequence[int] = ()  # the tokens of the entries after those
    inputs: Tensors = field(default_factory=dict)  # along the last axis, a window and then the tentative entries
    memories: Tensors = field(default_factory=dict)
    # A draft goes on from its last tentative entry at every step, so it also keeps the memories after that one.
    latest: Tensors = field(default_factory=dict)

    def window(self, key: tuple[int, int], entry: int) -> Any:
        """What a convolution has read just before an entry."""
        inputs, skipped = self.inputs[key], entry - self.absorbed
        return inputs[..., skipped : skipped + inputs.shape[-1] - len(self.tentative)]


class _Row:
    """One sequence in a pass, which takes its state from `before` to `after`."""

    def __init__(self, segment: Segment, before: _State, has_memories: bool) -> None:
        absorbed, kept = segment.absorbed_after(before.absorbed), segment.start - before.absorbed
        assert 0 <= kept <= len(before.tentative), "The state cannot go on from that entry."
        tokens = [*before.tentative[:kept], *segment.tokens]
        self.before, self.after = before, _State(absorbed, tokens[absorbed - before.absorbed :])
        self.memories, start = before.memories, segment.start
        if before.latest and kept == len(before.tentative) and absorbed == before.absorbed:
            self.memories = before.latest
        elif has_memories:
            start = before.absorbed
        self.segment = replace(segment, start=start, tokens=tokens[start - before.absorbed :])
        # Each of these is filled with the memories after so many of the pass's tokens.
        self.wanted: list[tuple[Tensors, int]] = []
        if absorbed > before.absorbed:
            self.wanted.append((self.after.memories, absorbed - start))
        else:
            self.after.memories.update(before.memories)
        if self.after.tentative and not segment.parents:
            self.wanted.append((self.after.latest, len(self.segment.tokens)))

    def note_inputs(self, key: tuple[int, int], new: Any, window: int) -> None:
        before, start = self.before, self.segment.start
        old = before.inputs[key] if start else new.new_zeros(*new.shape[:-1], window)
        length, dropped = window + start - before.absorbed, self.after.absorbed - before.absorbed
        parts = old[..., dropped:length], new[..., max(dropped - length, 0) : len(self.segment.tokens)]
        self.after.inputs[key] = torch.cat(parts, dim=-1)


class RecurrentCache(Cache):  # type: ignore[misc]
    """What a model sees of the states in one pass. Either every row starts a sequence, or none does."""

    def __init__(self, layers: list[Any], rows: Sequence[_Row], is_stepwise: bool) -> None:
        super().__init__(layers=layers)
        self._rows, self._is_stepwise = rows, is_stepwise
        self._is_fresh = not rows[0].segment.start
        self._width = max(len(row.segment.tokens) for row in rows)

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return not self._is_fresh

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # Otherwise a convolution would change its window in place.

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        if self._is_fresh:
            return None
        return torch.cat([row.before.window((layer_idx, state_idx), row.segment.start) for row in self._rows])

    def update_conv_state(
        self, conv_states: Any, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: object
    ) -> Any:
        for row, new in zip(self._rows, conv_states.split(1), strict=True):
            row.note_inputs((layer_idx, state_idx), new, conv_kernel_size)
        return (
            conv_states if self._is_fresh else torch.cat([self.get_conv_state(layer_idx, state_idx), conv_states], -1)
        )

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        # It is a copy even for one row, as it must be, since some kernels write to it.
        return None if self._is_fresh else torch.cat([row.memories[layer_idx, state_idx] for row in self._rows])

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A layer takes so many of the last tokens one by one, and reports its memory before and after each."""
        if self._is_stepwise and not self._is_fresh:
            return self._width
        return self._width - min((count for row in self._rows for _, count in row.wanted), default=self._width)

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **_: object) -> Any:
        history = [recurrent_states] if torch.is_tensor(recurrent_states) else recurrent_states
        for index, row in enumerate(self._rows):
            for memories, count in row.wanted:
                if self._width - count >= len(history):
                    raise NotImplementedError(f"layer {layer_idx} gives its state only at the end of a pass")
                # A view would keep the whole batch's memory alive.
                memories[layer_idx, state_idx] = history[count - self._width - 1][index : index + 1].clone()
        return history[-1]


class RecurrentStates:
    """Each slot's state, and the saved ones."""

    def __init__(self) -> None:
        self._held: dict[int, _State] = {}
        self._saved: dict[int, _State] = {}
        self._rows: list[_Row] = []
        self._has_memories = self._is_stepwise = False

    def measure(self, forward: Callable[[Sequence[Segment]], object]) -> int:
        """Find out what the model keeps, given a first pass in slot 0. Return the bytes of one state, or 0.

        The scan of the first Mamba ignores the memory that it should start from. Such a model must take all its tokens
        one by one, except at the start of a sequence.
        """
        state = self._held[0]

        def after(shift: int) -> Iterable[Any]:
            self._held[0] = replace(state, memories={key: each + shift for key, each in state.memories.items()})
            forward([Segment(0, 1, [0, 0], 1)])
            return self._held[0].memories.values()

        self._has_memories = bool(state.memories)
        self._is_stepwise = self._has_memories and any(map(torch.allclose, after(0), after(1)))
        # A few tokens put so little in a memory that the logits might not show its loss.
        if self._is_stepwise and all(map(torch.allclose, after(0), after(1))):
            raise NotImplementedError("its layers ignore the state that they are given")
        return sum(each.nbytes for each in (*state.inputs.values(), *state.memories.values()))

    def can_batch(self, segments: Sequence[Segment]) -> bool:
        return len({not self._row(segment).segment.start for segment in segments}) == 1

    @contextmanager
    def advancing(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Call the model once in here, on the segments that this gives. They may start earlier."""
        self._rows = [self._row(segment) for segment in segments]
        try:
            yield [row.segment for row in self._rows]
            self._held |= {row.segment.slot: row.after for row in self._rows}
        finally:
            self._rows = []

    def as_cache(self, layers: list[Any]) -> Any:
        return RecurrentCache(layers, self._rows, self._is_stepwise)

    @contextmanager
    def undoable(self) -> Iterator[Callable[[int], None]]:
        """An error in here puts every state back. It gives a function that puts back one slot's."""
        before = dict(self._held)
        try:
            yield lambda slot: self._held.update({slot: before.get(slot, _State())})
        except BaseException:
            self._held = before
            raise

    def save(self, slot: int, place: int) -> None:
        state = self._held[slot]
        windows = {key: state.window(key, state.absorbed).clone() for key in state.inputs}
        self._saved[place] = _State(state.absorbed, (), windows, state.memories)

    def load(self, slot: int, place: int, length: int) -> None:
        assert self._saved[place].absorbed == length
        self._held[slot] = self._saved[place]

    def _row(self, segment: Segment) -> _Row:
        return _Row(segment, self._held[segment.slot] if segment.start else _State(), self._has_memories)
