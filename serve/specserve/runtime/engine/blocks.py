"""Which pages of the KV cache each slot has. Slots with the same prefix share its pages until one of them writes."""

import heapq
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def pages_for(entries: int, page_size: int) -> int:
    return -(-entries // page_size)


@dataclass(frozen=True)
class CacheUsage:
    """In tokens, rounded up to whole pages. A prefix that slots share is counted for each, as it is for admission."""

    running: int  # held by running requests
    idle: int  # kept from finished requests, and given up when the room is needed
    capacity: int


class PageTables:
    def __init__(
        self,
        slots: int,
        pages: int,
        page_size: int,
        copy: Callable[[int, int], None],
        discard: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`copy` takes a source and a destination page. `discard` is called for a page that no slot has any more."""
        self._tables: list[list[int]] = [[] for _ in range(slots)]
        self._users: Counter[int] = Counter()
        self._free = list(range(pages))  # a heap
        self._size, self._copy, self._discard = page_size, copy, discard
        self._lock = threading.Lock()  # A slot may be released while a pass that timed out is still running.

    @property
    def pages_in_use(self) -> int:
        return len(self._users)

    def is_ready(self, slot: int, start: int, end: int) -> bool:
        """Whether these entries lie in one page that is the slot's own already, as they do in most passes."""
        table, index = self._tables[slot], start // self._size
        return index == (end - 1) // self._size and index < len(table) and self._users[table[index]] == 1

    def for_writing(self, slot: int, start: int, end: int) -> list[int]:
        """The slot's pages, of which those for the entries from `start` to `end` are now its own."""
        with self._lock:
            table = self._tables[slot]
            if len(table) < pages_for(start, self._size):
                raise ValueError(f"slot {slot} does not hold the {start} entries before the segment")
            for index in range(start // self._size, pages_for(end, self._size)):
                if index == len(table):
                    table.append(self._take())
                elif self._users[shared := table[index]] > 1:
                    table[index] = self._take()
                    self._copy(shared, table[index])
                    self._users[shared] -= 1
            return list(table)

    def places(self, slot: int, entries: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these entries of a slot lie, with all the pages laid end to end."""
        pages = np.array(self._tables[slot], np.int64)[entries // self._size]
        return np.asarray(pages * self._size + entries % self._size)

    def share(self, source: int, destination: int, length: int) -> list[int]:
        """Return the destination's pages."""
        with self._lock:
            shared = self._tables[source][: pages_for(length, self._size)]
            self._users.update(shared)
            self._replace(destination, shared)
            return list(shared)

    def release(self, slot: int) -> None:
        with self._lock:
            self._replace(slot, [])

    def _take(self) -> int:
        page = heapq.heappop(self._free)
        self._users[page] = 1
        return page

    def _replace(self, slot: int, table: list[int]) -> None:
        for page in self._tables[slot]:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._discard(page)
                heapq.heappush(self._free, page)
        self._tables[slot] = table
