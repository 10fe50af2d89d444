"""Proposals under a grammar: only legal paths are verified, and what the grammar forces after a node is free."""

from ..api.tokens import Constraint
from .tree import ROOT, Tree

_UNLIKELY = 0.05  # Such a node is seldom verified, so the mask after it is not worth making.


def legal_part(tree: Tree, constraint: Constraint) -> Tree:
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
