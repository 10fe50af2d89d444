"""The block manager, which owns one model's KV cache: its page tables, its prefix cache, and the count of its room.

A page is in one of three states. It is *in use* while the table of a running request lists it, and it then counts once
however many tables do. It is *idle* if it is only in the prefix cache, and otherwise it is *free*. A request takes free
pages first, and then evicts the idle page that was least recently used. It never writes to a page that another request
or the prefix cache can see, but gets a copy of that page first.

A model with recurrent layers needs a saved state as well as the pages, so it resumes only where `states.py` has one.

Everything here runs between passes, on the scheduler's thread. A runner only reads the tables that it is given.
"""

import heapq
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..api.tokens import TokenRequest
from ..speculation.tree import MAX_NODES
from .prefixes import Node, PrefixTree
from .runner import SAVED_STATES_PER_SLOT, Runner, Segment, pages_for
from .states import LEAST_GAIN, PROMPT_MARGIN, SavedStates


@dataclass(frozen=True)
class CacheUsage:
    """In tokens, rounded up to whole pages."""

    running: int  # held by running requests, or promised to the prompts that they are prefilling
    idle: int  # kept from finished requests, and given up when the room is needed
    capacity: int


@dataclass(eq=False, slots=True)
class Slot:
    """One running request's part of one KV cache."""

    index: int  # its row in whatever the runner keeps for each running request
    scope: str  # Only requests with the same scope share pages.
    reads_cache: bool
    writes_cache: bool
    prompt_length: int
    expected: int  # the length that it is about to reach, for which admission leaves room
    node: Node  # where its tokens were last found in the prefix tree, so that a search need not start at the root
    tokens: list[int] = field(default_factory=list)  # the sequence whose keys and values it holds
    pages: tuple[int, ...] = ()  # its page table, which is replaced and never changed, since a pass may still read it
    shared: int = 0  # Pages from this number on are its own, and not in the prefix cache.
    reused: int = 0  # how many of its prompt's tokens came from the prefix cache
    absorbed: int = 0  # the entries that its recurrent state holds for good
    stops: Sequence[int] = ()  # the lengths, in order, at which its prefill pauses so that the state can be saved


class BlockManager:
    def __init__(self, runner: Runner, max_tokens: int = sys.maxsize) -> None:
        """It uses all the runner's pages, or as many as hold `max_tokens`."""
        self._runner, self._size = runner, runner.page_size
        overhang = MAX_NODES if runner.max_branches > 1 else 0  # A tree is stored after the sequence's last token.
        wanted = runner.slots * pages_for(runner.max_seq_len + overhang, self._size)
        self.capacity = min(wanted, max_tokens // self._size, wanted if runner.pages is None else runner.pages)
        self.max_seq_len = min(runner.max_seq_len, self.capacity * self._size - overhang)  # that fits by itself
        self._is_ample = self.capacity == wanted
        self._tree = PrefixTree(self._size)
        self._states = SavedStates(SAVED_STATES_PER_SLOT * runner.slots) if runner.state_bytes else None
        self._users: dict[int, int] = {}  # for each page that is in use, how many tables list it
        self._idle: OrderedDict[int, None] = OrderedDict()  # from the least recently used
        # On a CPU a page takes memory once it is written, so freed pages are used again before untouched ones.
        self._freed: list[int] = []
        self._touched = 0
        self._slots: set[Slot] = set()
        self._free_slots = list(range(runner.slots))  # a heap, so that running requests stay close together

    @property
    def available(self) -> int:
        """The pages that are free or idle."""
        return self.capacity - len(self._users)

    def usage(self) -> CacheUsage:
        running = min(len(self._users) + self._promised(), self.capacity)
        idle = min(len(self._idle), self.capacity - running)
        return CacheUsage(running * self._size, idle * self._size, self.capacity * self._size)

    def has_room(self, request: TokenRequest, tokens: Sequence[int]) -> bool:
        """Whether a request that starts from `tokens` fits beside the prompts of those that are running."""
        if self._is_ample:
            return True
        lacking = pages_for(len(tokens), self._size) + self._promised() - self.available
        if lacking > 0 and _reads_cache(request) and self._runner.shares_pages:
            pages, length = self._tree.match(_scope(request), tokens[:-1], self._tree.root)
            length = self._states.find(_scope(request), tokens, length).length if self._states else length
            lacking -= sum(page in self._users for page in pages[: length // self._size])
        return lacking <= 0

    def open(self, request: TokenRequest) -> Slot:
        """A health probe takes nothing from the prefix cache, and leaves nothing in it."""
        index, reads, writes = heapq.heappop(self._free_slots), _reads_cache(request), not request.is_probe
        length = len(request.prompt)
        self._slots.add(slot := Slot(index, _scope(request), reads, writes, length, length, self._tree.root))
        return slot

    def reuse(self, slot: Slot, tokens: Sequence[int]) -> int:
        """Extend the slot with as much of `tokens` as the prefix cache has. Return how many tokens it has gained."""
        held, node = len(slot.tokens), self._last_node(slot)
        pages, length = self._tree.match(slot.scope, tokens, node) if slot.reads_cache else ([], 0)
        if self._states:
            state = self._states.find(slot.scope, tokens, length)
            slot.stops, length = _stops(slot, length if length > held else 0, state.length), state.length
        if length <= held:
            return 0
        kept = held // self._size
        pages = pages[kept - node.depth : pages_for(length, self._size) - node.depth]
        if not self._runner.shares_pages and len(pages) > self.available:
            return 0  # Each would cost an available page: itself if it is idle, and otherwise its copy.
        self._hold(pages)
        self._cut(slot, kept)
        del slot.tokens[kept * self._size :]  # If a copy fails, the slot must not claim the tokens of that page.
        slot.absorbed = 0
        slot.pages += tuple(pages)
        slot.node, slot.shared = node, len(slot.pages)
        if not self._runner.shares_pages:
            self._unshare(slot, kept)
        slot.tokens += tokens[kept * self._size : length]
        slot.reused = min(slot.reused + length - held, slot.prompt_length)
        self._runner.resume(slot.index, slot.tokens)
        if self._states:
            self._runner.load_state(slot.index, *state)
            slot.absorbed = length
        return length - held

    def allocate(self, slot: Slot, start: int, end: int) -> bool:
        """Give the slot pages of its own for the entries from `start` to `end`. Return False if there are too few."""
        if start < slot.shared * self._size and not self._take_over(slot, start):
            return False
        if end > len(slot.pages) * self._size:
            if (count := pages_for(end, self._size) - len(slot.pages)) > self.available:
                return False
            slot.pages += tuple(self._take() for _ in range(count))
        return True

    def record(self, slot: Slot, segment: Segment) -> None:
        """Note that a pass has computed the segment."""
        # A tree's nodes are not a sequence, so another request must never take them for a prefix.
        slot.tokens += segment.tokens[: -len(segment.parents) or None]
        if self._states:
            slot.absorbed = segment.absorbed_after(slot.absorbed)
            if segment.end in slot.stops:
                self._save_state(slot)

    def lose_state(self, slot: Slot) -> None:
        """The slot's recurrent state, if it has one, is of no more use. So its sequence must start again."""
        if self._states:
            slot.tokens.clear()
            slot.absorbed = 0

    def publish(self, slot: Slot, is_final: bool = False) -> None:
        """Add the slot's full pages to the prefix cache. If it will write no more, add its last page too."""
        if not slot.writes_cache:
            return
        node = self._last_node(slot)
        count = pages_for(len(slot.tokens), self._size) if is_final else len(slot.tokens) // self._size
        for page in slot.pages[node.depth : count]:
            node, removed = self._tree.insert(slot.scope, slot.tokens, node, page)
            self._free_if_idle(removed)
        slot.node, slot.shared = node, max(slot.shared, count)

    def close(self, slot: Slot) -> None:
        self.publish(slot, is_final=True)
        self._save_state(slot)
        self._cut(slot, 0)
        for node in slot.node.path_to_root():  # A sequence is evicted from its end, since its start is of more use.
            if node.page in self._idle:
                self._idle.move_to_end(node.page)
        self._slots.remove(slot)
        heapq.heappush(self._free_slots, slot.index)

    def _save_state(self, slot: Slot) -> None:
        if self._states and slot.writes_cache:
            place = self._states.add(slot.scope, slot.tokens[: slot.absorbed])
            if place is not None:
                self._runner.save_state(slot.index, place)

    def _promised(self) -> int:
        return sum(max(0, pages_for(slot.expected, self._size) - len(slot.pages)) for slot in self._slots)

    def _last_node(self, slot: Slot) -> Node:
        """The slot's node, unless that has been evicted or the slot has been rolled back past it."""
        node = slot.node
        return node if node.parent and node.depth * self._size <= len(slot.tokens) else self._tree.root

    def _take_over(self, slot: Slot, start: int) -> bool:
        """Drop the pages after entry `start`, and copy the page that it lies in if others can see that."""
        index = start // self._size
        self._cut(slot, pages_for(start, self._size))
        slot.node = self._last_node(slot)
        for page in slot.pages[index:]:
            if self._users[page] > 1 and not self.available:
                return False
            if self._users[page] > 1 or page in self._tree.nodes:
                self._cut(slot, index)
                slot.pages += (self._take(),)  # In a full cache this may evict the same page, which saves the copy.
                if slot.pages[index] != page:
                    on_page = slot.tokens[index * self._size :]
                    del slot.tokens[index * self._size :]  # They come back only if the copy succeeds.
                    self._runner.copy_pages([page], slot.pages[index:])
                    slot.tokens += on_page
        slot.shared = index
        return True

    def _unshare(self, slot: Slot, first: int) -> None:
        """From page number `first` on, swap those that another running request also holds for copies."""
        if copies := {page: self._take() for page in slot.pages[first:] if self._users[page] > 1}:
            slot.pages = tuple(copies.get(page, page) for page in slot.pages)
            self._release(copies)
            self._runner.copy_pages(list(copies), list(copies.values()))

    def _take(self) -> int:
        if not self._freed and self._touched < self.capacity:
            self._freed.append(self._touched)
            self._touched += 1
        elif not self._freed:
            self._free_if_idle(self._tree.remove(self._tree.nodes[next(iter(self._idle))]))
        self._users[page := self._freed.pop()] = 1
        return page

    def _hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def _cut(self, slot: Slot, count: int) -> None:
        self._release(reversed(slot.pages[count:]))
        slot.pages = slot.pages[:count]

    def _release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if users := self._users.pop(page) - 1:
                self._users[page] = users
            elif page in self._tree.nodes:
                self._idle[page] = None
            else:
                self._freed.append(page)

    def _free_if_idle(self, pages: Iterable[int]) -> None:
        """These pages have left the prefix cache. Those that are in use are freed when they are released."""
        for page in pages:
            if page in self._idle:
                del self._idle[page]
                self._freed.append(page)


def _stops(slot: Slot, matched: int, resumed: int) -> list[int]:
    """The prefix cache has the pages of `matched` tokens, and a state for `resumed`. Each stop costs a further pass."""
    stops, last = [resumed], slot.prompt_length - PROMPT_MARGIN
    for stop in (min(matched, last), last) if slot.writes_cache else ():
        if stop - stops[-1] >= LEAST_GAIN:
            stops.append(stop)
    return stops[1:]


def _scope(request: TokenRequest) -> str:
    return repr(request.options.cache_salt)


def _reads_cache(request: TokenRequest) -> bool:
    """Scoring a prompt needs the logits of every token, which the cache does not keep."""
    return request.options.reuse_prefix and request.options.prompt_logprobs is None and not request.is_probe
