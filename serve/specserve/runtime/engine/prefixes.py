"""The index of the prefix cache: a tree that finds the pages which hold the start of a sequence.

Each node stands for one page, and the path from the root spells the tokens up to the end of that page. Only a leaf may
have fewer tokens than a page holds. The tree only records what the pages contain, and `blocks.py` owns them.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..api.tokens import matching_prefix

Key = tuple[str, tuple[int, ...]]  # the scope of a `cache_salt`, and a page's tokens


@dataclass(eq=False, slots=True)
class Node:
    page: int
    key: Key
    parent: "Node | None"  # It is None for the root, and for a node that has been removed.
    depth: int  # the number of pages up to and including this one
    children: dict[Key, "Node"] = field(default_factory=dict)
    # The children's keys in order. Of all keys, the two beside a new one share the longest prefix with it.
    keys: list[Key] = field(default_factory=list)

    def path_to_root(self) -> Iterator["Node"]:
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    def __init__(self, page_size: int) -> None:
        self.root = Node(-1, ("", ()), None, 0)
        self.nodes: dict[int, Node] = {}  # by page
        self._size = page_size

    def match(self, scope: str, tokens: Sequence[int], node: Node) -> tuple[list[int], int]:
        """Return the pages after `node` that continue `tokens`, and how many of `tokens` are cached in all.

        The last page may match only in part.
        """
        pages = []
        while True:
            key, length = self._key(scope, tokens, node.depth), node.depth * self._size
            if len(key[1]) < self._size or key not in node.children:
                break
            node = node.children[key]
            pages.append(node.page)
        place = bisect_left(node.keys, key)
        nearest = [other for other in node.keys[max(place - 1, 0) : place + 1] if other[0] == scope]
        shared, best = max(((matching_prefix(other[1], key[1]), other) for other in nearest), default=(0, key))
        return [*pages, node.children[best].page] if shared else pages, length + shared

    def insert(self, scope: str, tokens: Sequence[int], parent: Node, page: int) -> tuple[Node, list[int]]:
        """Record that `page` holds the tokens after `parent`, unless another page already has them.

        Return the node that has those tokens, and the pages that have left the tree because it holds all of theirs.
        """
        key = self._key(scope, tokens, parent.depth)
        place = bisect_left(parent.keys, key)
        if place < len(parent.keys) and _starts_with(parent.keys[place], key):
            return parent.children[parent.keys[place]], []
        removed = []
        if place and _starts_with(key, parent.keys[place - 1]):
            place -= 1
            removed = self.remove(parent.children[parent.keys[place]])
        parent.keys.insert(place, key)
        node = self.nodes[page] = parent.children[key] = Node(page, key, parent, parent.depth + 1)
        return node, removed

    def remove(self, node: Node) -> list[int]:
        """Remove a node and its descendants, which could no longer be found. Return their pages."""
        assert node.parent
        del node.parent.children[node.key], node.parent.keys[bisect_left(node.parent.keys, node.key)]
        removed = [node]
        for each in removed:
            removed += each.children.values()
            each.parent, each.children = None, {}
            del self.nodes[each.page]
        return [each.page for each in removed]

    def _key(self, scope: str, tokens: Sequence[int], index: int) -> Key:
        return scope, tuple(tokens[index * self._size : (index + 1) * self._size])


def _starts_with(key: Key, prefix: Key) -> bool:
    return key[0] == prefix[0] and key[1][: len(prefix[1])] == prefix[1]
