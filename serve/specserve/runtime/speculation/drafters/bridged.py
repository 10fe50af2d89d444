"""Drafting with a model that has another tokenizer. It continues the text, which is then tokenized for the target.

A chain or a tree is grown in the draft's own tokens, just as for any draft model. Each node of that stands for the
chance that the answer goes on with its text and with none of its children's. Those chances are added up along the
target's tokens for each text, and that gives the round's tree.
"""

from collections.abc import Callable, Sequence
from typing import cast

from ...api.tokens import TokenRequest
from ...text.bridge.pair import Bridge
from ..acceptance import Acceptance, Predictor, log_odds
from ..interfaces import Engine, Session, Verdict
from ..policy import DraftPlan
from ..tree import ROOT, Tree
from .bridged_session import BridgedSession, Piece, draft_request
from .coupling import Coupling, Noise
from .model import DraftModel, History, ModelDrafter

_MOST_IN_A_ROUND = 1024  # of the target's tokens. A draft that is further behind catches up over several rounds.
_SLIGHT = 0.004  # A piece with a lower chance would never be verified.
# The chance that a text's last token stays as it is when more text follows, by the text's last byte.
_STAYING = ((bytes.isalpha, 0.95), (bytes.isdigit, 0.6), (bytes.isspace, 0.7), (bytes.isascii, 0.8), (bool, 0.7))


class BridgedModel(DraftModel):
    def __init__(
        self, engine: Engine, bridge: Bridge, noise: Noise | None, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        """With the target's `noise`, the draft follows a sampling target's draws. Without it, it is greedy."""
        super().__init__(engine, engine.vocab_size, on_failure)
        self.bridge, self.coupling = bridge, Coupling(noise) if noise else None
        self.staying = Predictor([log_odds(chance) for _, chance in _STAYING], offset_rate=0)

    def open(self, request: TokenRequest) -> "BridgedDrafter":
        return BridgedDrafter(self, request, self._histories[request.options.greedy])


class BridgedDrafter(ModelDrafter):
    _model: BridgedModel

    def __init__(self, model: BridgedModel, request: TokenRequest, history: History) -> None:
        self._request = request
        super().__init__(model, draft_request(request, model.bridge, model.engine), history)
        self._staying = Acceptance(model.staying)
        self._followed = len(request.prompt)  # how many of the target's tokens the transcript has
        self._read = 0  # how many of its own tokens the draft model has been given
        self._room = 0  # for this round's pieces
        self._pieces = Tree()  # of this round
        self._found: list[Piece | None] = []  # for each of those nodes

    def observe(self, verdict: Verdict) -> None:
        if not (tree := self._pieces):
            return super().observe(Verdict([]))
        session, self._pieces = self._bridged, Tree()
        ways = session.transcript.ways_to_end(session.transcript.continued(verdict.tokens))
        produced = max((session.pieces(way) or [] for way in ways), key=lambda way: len(tree.path(way)))
        session.learn(produced)
        path = tree.path(produced)
        is_known = path and (len(path) < len(produced) or path[-1] not in tree.parents)
        if is_known and (piece := self._found[path[-1]]) and piece.text.open:
            stays = tuple(verdict.tokens[: len(piece.text.tokens)]) == piece.text.tokens
            self._staying.observe(stays, _kind(piece))
        return super().observe(Verdict(produced))

    async def _propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        self._room = self._bridged.begin(tokens) if self._catch_up(tokens) else 0
        pieces = self._as_pieces(tree) if self._room > 0 and plan.tree else Tree()
        self._pieces = await super()._propose(pieces, tokens, plan)
        self._add_texts(tree)
        return tree

    def _open(self, request: TokenRequest) -> Session:
        model = self._model
        self._bridged = BridgedSession(model.engine, model.bridge, self._request, request, model.coupling)
        return cast(Session, self._bridged)  # It has what a drafter uses of one.

    def _lengths(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The target's new tokens are taken to be as many for the draft."""
        length = len(self._bridged.transcript.context) + len(tokens) - self._followed
        return length, length - self._read

    def _follow(self, tokens: Sequence[int]) -> int:
        return 0 if self._failed else max(self._room, 0)

    def _catch_up(self, tokens: Sequence[int]) -> bool:
        new, transcript = tokens[self._followed : self._followed + _MOST_IN_A_ROUND], self._bridged.transcript
        transcript.add(new)
        self._followed += len(new)
        if is_ready := self._followed == len(tokens):
            self._read = len(transcript.context)
        return is_ready

    def _as_pieces(self, tree: Tree) -> Tree:
        """Other drafters' nodes in the draft's tokens, so that the draft model scores them and goes on from them."""
        session, pieces = self._bridged, Tree()
        for leaf in sorted(set(range(len(tree))).difference(tree.parents)):
            tokens = tree.tokens_to(leaf)
            nodes = [tree.nodes[index] for index in tree.path(tokens)]
            piece, parent = session.root, ROOT
            for token in session.pieces(session.transcript.continued(tokens)) or ():
                if not (following := session.after(piece, token)):
                    break
                # A piece is as likely as the token in which it ends.
                piece, node = following, nodes[min(max(len(following.text.tokens), 1), len(nodes)) - 1]
                chance = min(node.chance, 1.0 if parent == ROOT else pieces.nodes[parent].chance)
                parent = pieces.add(token, parent, node.source, chance)
        return pieces

    def _add_texts(self, tree: Tree) -> None:
        """Add the pieces' texts to the round's tree. Its other nodes get new chances, if the draft has scored them."""
        session, nodes, others = self._bridged, self._pieces.nodes, len(tree)
        self._found = found = list[Piece | None]()
        own = [node.chance for node in nodes]  # the part of each chance that is in none of the node's children
        for node in nodes:
            parent = session.root if node.parent == ROOT else found[node.parent]
            is_wanted = node.chance >= _SLIGHT or node.source != self.source
            found.append(session.after(parent, node.token) if parent and is_wanted else None)
            if found[-1] and node.parent != ROOT:
                own[node.parent] -= node.chance
        sums: dict[int, float] = {}
        for piece, chance in zip(found, own, strict=True):
            if not (piece and piece.text.tokens):
                continue
            index, chance = ROOT, max(chance, 0)
            for token in piece.text.tokens:
                index = tree.add(token, index, self.source, 0)
                sums[index] = sums.get(index, 0) + chance
            if piece.text.open:
                sums[index] -= chance * (1 - self._staying.chance(_kind(piece)))
        chances = {ROOT: 1.0} | {index: node.chance for index, node in enumerate(tree.nodes[:others])}
        for index, node in enumerate(tree.nodes):
            most = 1.0 if node.parent == ROOT else tree.nodes[node.parent].chance
            if index in sums and (index >= others or self._growth):
                node.chance = min(sums[index], most)
            else:
                node.chance = most * chances[index] / max(chances[node.parent], 1e-12)


def _kind(piece: Piece) -> int:
    return next(kind for kind, (holds, _) in enumerate(_STAYING) if holds(piece.text.open[-1:]))
