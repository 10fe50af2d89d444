"""A proposal: a tree of draft tokens that continue a sequence. A chain is the tree with one branch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..api.results import DraftNode, DraftSource, Round
from ..api.tokens import Constraint

_UNLIKELY = 0.05  # Such a node is seldom verified, so the mask after it is not worth making.
ROOT = -1  # the parent of a node that follows the sequence's last token
MAX_NODES = 64  # the most that any engine is given


@dataclass
class Node:
    token: int
    parent: int  # an index into the tree's nodes, or ROOT
    source: DraftSource
    chance: float  # that the target accepts this node, and so all of its ancestors


class Tree:
    """A parent always comes before its children, and siblings have different tokens."""

    __slots__ = ("_children", "nodes")

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._children: dict[tuple[int, int], int] = {}  # (parent, token) -> node

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def tokens(self) -> list[int]:
        return [node.token for node in self.nodes]

    @property
    def parents(self) -> list[int]:
        return [node.parent for node in self.nodes]

    def add(self, token: int, parent: int, source: DraftSource, chance: float) -> int:
        """Return the node's index. A node that two drafters propose is shared, and keeps the higher chance."""
        index = self._children.setdefault((parent, token), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(Node(token, parent, source, chance))
        self.nodes[index].chance = max(self.nodes[index].chance, chance)
        return index

    def add_chain(self, tokens: Iterable[int], source: DraftSource, acceptance_rates: Iterable[float]) -> None:
        """Each rate is the chance that its token is accepted, given that those before it are."""
        parent, chance = ROOT, 1.0
        for token, rate in zip(tokens, acceptance_rates, strict=False):
            chance *= rate
            parent = self.add(token, parent, source, chance)

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def path(self, tokens: Sequence[int]) -> list[int]:
        """The nodes that spell the longest prefix of `tokens`."""
        path = [ROOT]
        for token in tokens:
            if (node := self.child(path[-1], token)) is None:
                break
            path.append(node)
        return path[1:]

    def report(self, verdict: Sequence[int], used: int, forced: int) -> Round | None:
        """How it fared against the target's tokens, of which the first `used` count.

        Forced tokens are reported as a chain that the tree hangs from.
        """
        if not (self.nodes or forced):
            return None
        path = self.path(verdict[:used])
        nodes = [DraftNode(ROOT + index, "grammar", True) for index in range(forced)]
        nodes += [DraftNode(node.parent + forced, node.source, index in path) for index, node in enumerate(self.nodes)]
        source = nodes[path[-1] + forced if path else 0].source
        is_plain = all(node.parent == ROOT + index and node.source == source for index, node in enumerate(nodes))
        return Round(source, len(nodes), forced + len(path), tree=() if is_plain else tuple(nodes))

    def tokens_to(self, index: int) -> list[int]:
        """The tokens of a node's ancestors and of the node, in order."""
        tokens = []
        while index != ROOT:
            tokens.append(self.nodes[index].token)
            index = self.nodes[index].parent
        return tokens[::-1]

    def likeliest(self, max_branches: int, max_depth: int | None = None) -> list[int]:
        """The nodes from the likeliest down, without those that would make too many branches, or too long a one.

        A child is never likelier than its parent, so every prefix of the list is itself a tree.
        """
        has_child, branches = {ROOT: False}, 1
        depths = {ROOT: 0}
        for index in sorted(range(len(self.nodes)), key=lambda index: -self.nodes[index].chance):
            parent = self.nodes[index].parent
            if parent in has_child and depths[parent] != max_depth and branches + has_child[parent] <= max_branches:
                branches += has_child[parent]
                has_child[parent], has_child[index] = True, False
                depths[index] = depths[parent] + 1
        return list(has_child)[1:]

    def subtree(self, indexes: Iterable[int]) -> "Tree":
        """A tree of these nodes, which must include their ancestors."""
        tree, renumbered = Tree(), {ROOT: ROOT}
        for index in sorted(indexes):
            node = self.nodes[index]
            renumbered[index] = tree.add(node.token, renumbered[node.parent], node.source, node.chance)
        return tree


def legal_part(tree: Tree, constraint: Constraint) -> Tree:
    """The paths that a grammar allows, which are the only ones to be verified."""
    legal = {ROOT: True}
    for index, node in enumerate(tree.nodes):
        path = tree.tokens_to(index)
        legal[index] = legal[node.parent] and constraint.legal_length(path) == len(path)
    return tree if all(legal.values()) else tree.subtree(index for index in range(len(tree)) if legal[index])


def add_forced(tree: Tree, constraint: Constraint, max_depth: int, first: int = 0) -> None:
    """Extend the nodes from number `first` on. A forced token is as likely to be accepted as its parent."""
    for index in range(first, len(tree)):
        if tree.nodes[index].chance < _UNLIKELY:
            continue
        path, parent = tree.tokens_to(index), index
        for token in constraint.forced(path, max_depth - len(path)):
            parent = tree.add(token, parent, "grammar", tree.nodes[index].chance)
