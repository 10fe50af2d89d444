"""The slots of a KV cache. A new request skips the prefill of the longest prefix that a slot of its salt holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..api.tokens import matching_prefix
from .blocks import CacheUsage, pages_for
from .runner import Runner

# Finished requests keep their KV up to this much in all. The latest keeps it whatever its size.
IDLE_BYTES = 512 * 2**20
_SET_ASIDE_TOKENS = 64  # A health probe needs only a few.


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # the sequence whose keys and values it holds
    touched: int = 0  # positions that have memory behind them
    reserved: int = 0  # how long its running request may grow
    salt: str | None = None  # the `cache_salt` of the request that its tokens came from


@dataclass(frozen=True)
class _Loan:
    """What a slot that is lent to a health probe goes back to."""

    home: list[Slot]
    place: int = 0
    tokens: list[int] = field(default_factory=list)
    touched: int = 0
    put_back: Callable[[], None] | None = None


class SlotPool:
    def __init__(self, model: Runner, idle_bytes: int = IDLE_BYTES, spare: int = 0) -> None:
        """The last `spare` slots are kept empty, for health probes."""
        self._model = model
        self._idle_tokens = idle_bytes // model.kv_bytes_per_token
        self._slots = [Slot(index) for index in range(model.slots)]
        kept = model.slots - max(spare, 0)
        self._idle, self._spare = self._slots[:kept], self._slots[kept:]  # Idle slots are least recently used first.
        self._borrowed: dict[Slot, _Loan] = {}
        self._request_slots = self._slots[:kept]

    def acquire(self, tokens: Sequence[int], longest: int = 0, salt: str | None = None) -> Slot:
        """Take an idle slot with the longest prefix of `tokens` that is cached under `salt`, and room for `longest`."""
        # A slot that is lent to a probe has the probe's tokens, but still the salt of those that were set aside.
        shared = {
            slot: matching_prefix(slot.tokens, tokens) if slot.salt == salt and slot not in self._borrowed else 0
            for slot in self._slots
        }
        donor = max(self._slots, key=lambda slot: (shared[slot], slot in self._idle))
        length = shared[donor]
        if donor in self._idle and 2 * length >= len(donor.tokens):
            slot = donor
        else:  # The donor is in use, or most of it may serve another conversation, so its prefix is copied.
            empty = [slot for slot in self._idle if not slot.tokens]
            slot = min(empty, key=lambda slot: slot.index) if empty else self._idle[0]
        self._idle.remove(slot)
        if slot is not donor:
            self._clear(slot)
        if slot is not donor or slot.touched:
            self._model.copy_prefix(donor.index, slot.index, length)
        slot.tokens, slot.touched, slot.salt = donor.tokens[:length], length, salt
        self._reserve(slot, longest)
        return slot

    def borrow(self, longest: int = 0) -> Slot:
        """Take a slot for a health probe. If there is no empty one, what the probe will overwrite is set aside."""
        home = self._spare or self._idle
        slot = min(home, key=lambda slot: len(slot.tokens))
        if slot.tokens and (put_back := self._model.set_aside(slot.index, _SET_ASIDE_TOKENS)):
            self._borrowed[slot] = _Loan(home, home.index(slot), slot.tokens, slot.touched, put_back)
            slot.tokens, slot.touched = [], 0
        else:
            self._borrowed[slot] = _Loan(home)
            self._clear(slot)
        home.remove(slot)
        self._reserve(slot, longest)
        return slot

    def release(self, slot: Slot, is_settled: bool = True) -> None:
        """A slot is not settled while a pass that has timed out may still write to it."""
        slot.reserved = 0
        if loan := self._borrowed.pop(slot, None):
            written, slot.touched = slot.touched, max(slot.touched, loan.touched)
            if loan.put_back and is_settled and written <= _SET_ASIDE_TOKENS:
                loan.put_back()
                slot.tokens = loan.tokens
            else:
                self._clear(slot)
            loan.home.insert(loan.place, slot)
            return
        self._idle.append(slot)
        for oldest in self._idle[:-1]:
            if sum(idle.touched for idle in self._idle) <= self._idle_tokens:
                break
            self._clear(oldest)

    def usage(self) -> CacheUsage:
        """Health probes are left out."""
        model, idle = self._model, set(self._idle)

        def held(slots: Iterable[Slot]) -> int:
            pages = sum(pages_for(min(slot.touched, model.max_seq_len), model.page_size) for slot in slots)
            return pages * model.page_size

        pages = len(self._request_slots) * pages_for(model.max_seq_len, model.page_size)
        running = (slot for slot in self._request_slots if slot not in idle and slot not in self._borrowed)
        return CacheUsage(held(running), held(idle), min(pages, model.max_pages or pages) * model.page_size)

    def _reserve(self, slot: Slot, longest: int) -> None:
        """Clear idle slots until every running request can reach its end. A shared page is counted for each slot."""
        slot.reserved, size = min(longest, self._model.max_seq_len), self._model.page_size
        if self._model.max_pages is None:
            return
        excess = sum(pages_for(max(each.touched, each.reserved), size) for each in self._slots) - self._model.max_pages
        for oldest in self._idle:
            if excess <= 0:
                break
            excess -= pages_for(oldest.touched, size)
            self._clear(oldest)

    def _clear(self, slot: Slot) -> None:
        if slot.touched:
            self._model.release(slot.index)
        slot.tokens, slot.touched = [], 0
