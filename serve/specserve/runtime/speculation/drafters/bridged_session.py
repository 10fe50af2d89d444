"""Runs a draft model that has another tokenizer, so that the code which grows chains and trees need not know that.

That code sees *pieces*. A piece is one of the draft's tokens that adds text beyond the target's last token. The tokens
that only spell the transcript's pending text are hidden here, and a round's first piece may have begun within that.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from ...api.tokens import Constraint, Mask, TokenRequest
from ...text.bridge.continuation import Continuation
from ...text.bridge.pair import Bridge
from ...text.bridge.transcript import UNSETTLED, Transcript
from ..interfaces import Candidates, Draft, Engine
from ..policy import DraftPlan
from ..tree import MAX_NODES, ROOT, Tree
from .coupling import Coupling, Evidence
from .model import abridged

Path = tuple[int, ...]  # of tokens

_CANDIDATES, _SAMPLED_CANDIDATES = 8, 16  # asked of the model, since some are ruled out and noise may favour any
_NEGLIGIBLE = 0.01  # of the best candidate's confidence
_MERGING = 0.05  # the weight of text that the target's last token would have taken in
_ILLEGAL = 1e-4  # the weight of text that the request's grammar forbids


@dataclass(slots=True)
class Piece:
    text: Continuation  # from the target's last token to the end of this piece
    path: Path  # the draft's tokens from its context to the end of this piece
    following: dict[int, "Piece | None"] = field(default_factory=dict)
    draws: dict[int, Evidence] = field(default_factory=dict)  # for the candidates after it, under a sampling target


class _Healing:
    """The draft's constraint. Within the pending text, it allows only the tokens that agree with that."""

    is_slow = False

    def __init__(self, size: int) -> None:
        self._everything = np.ones(size, np.bool_)
        self.allowed: dict[Path, list[int]] = {}  # by the path before them

    def mask(self, path: Sequence[int] = ()) -> Mask:
        if (allowed := self.allowed.get(tuple(path))) is None:
            return self._everything
        mask = np.zeros_like(self._everything)
        mask[allowed] = True
        return mask


def draft_request(request: TokenRequest, bridge: Bridge, engine: Engine) -> TokenRequest:
    """The request in the draft's tokens. A server has made its prompt already, away from the event loop."""
    prompt = request.draft_prompt or bridge.translated_prompt(request.prompt)
    options = bridge.draft_options(request.options)
    own = TokenRequest(prompt, options, engine.max_seq_len, bridge.draft_controls, request.seed, request.is_probe)
    return replace(abridged(own, engine.draft_context), omitted=0)


class BridgedSession:
    def __init__(
        self, engine: Engine, bridge: Bridge, request: TokenRequest, own: TokenRequest, coupling: Coupling | None
    ) -> None:
        """`request` is the target's, and `own` is the draft's."""
        self._engine, self._bridge, self._request = engine, bridge, request
        self._coupling = None if request.options.greedy else coupling
        self._healing = _Healing(engine.vocab_size)
        constraint = cast(Constraint, self._healing) if engine.gives_confidences else None
        self._session = engine.open(replace(own, constraint=constraint))
        self._session.unsettled = UNSETTLED
        self.transcript = Transcript(bridge, own.prompt)
        self.root = Piece(Continuation(), ())
        self._position = 0  # of the target's next token
        self._ways: list[Path] = []
        self._given: Tree | None = None  # the draft's tokens that the model has been given in this round
        self._expanded: list[Piece | None] = []  # for each node of the tree of pieces that `expand` has been given

    def begin(self, tokens: Sequence[int]) -> int:
        """Start a round after the target's `tokens`, which the transcript has. Return how many pieces can follow."""
        transcript, pieces = self.transcript, self._bridge.draft.pieces
        self.root, self._position = Piece(Continuation.after(self._bridge, tokens), ()), len(tokens)
        self._ways = [tuple(way) for way in transcript.ways[: self._engine.max_branches]]
        self._given, self._expanded, self._healing.allowed = None, [], {}
        for way in self._ways:
            rest = transcript.pending
            for index, token in enumerate(way):
                self._healing.allowed.setdefault(way[:index], [*self._bridge.straddlers.get(rest, ())]).append(token)
                rest = rest[len(pieces[token]) :]
        return self._engine.max_seq_len - len(transcript.context) - max(map(len, self._ways))

    def after(self, parent: Piece, token: int, path: Path | None = None) -> Piece | None:
        """The piece that a token adds. A first piece needs the `path` to it, when it is first asked for."""
        if token not in parent.following:
            path = parent.path if path is None else path
            skipped = len(self.transcript.pending) - len(self._bridge.draft.spell(path)) if parent is self.root else 0
            text = parent.text.extended(self._bridge, token, skipped)
            parent.following[token] = Piece(text, (*path, token)) if text else None
        return parent.following[token]

    def pieces(self, drafts: Sequence[int]) -> list[int] | None:
        """The pieces among the draft's tokens from its context on. It is None unless they spell the pending text."""
        rest, spelled = self.transcript.pending, self._bridge.draft.pieces
        for index, token in enumerate(drafts):
            if rest and rest.startswith(spelled[token]):
                rest = rest[len(spelled[token]) :]
            elif spelled[token].startswith(rest):
                return list(drafts[index:]) if self.after(self.root, token, tuple(drafts[:index])) else []
            else:
                return None
        return None if rest else []

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        is_first, known = rows > len(tree), len(self._expanded)
        for node in tree.nodes[known:]:
            parent = self.root if node.parent == ROOT else self._expanded[node.parent]
            self._expanded.append(parent and self.after(parent, node.token))
        wanted = self._expanded[known:]
        found = await self._run([*(self._ways if is_first else ()), *(piece.path for piece in wanted if piece)])
        results = [self._weighed(self.root, self._first_candidates(found))] if is_first else []
        results += [self._weighed(piece, found.get(piece.path, ())) if piece else [] for piece in wanted]
        return [result[:count] for result in results]

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        if not self._engine.gives_confidences:
            return Draft(await self._draft_in_one_call(plan))
        drafted, confidences = list[int](), list[float]()
        async with aclosing(self.guesses()) as guesses:
            async for piece, confidence in guesses:
                drafted.append(piece.path[-1])
                confidences.append(confidence)
                if not plan.goes_on(confidences):
                    break
        return Draft(drafted, confidences)

    async def guesses(self) -> AsyncGenerator[tuple[Piece, float], None]:
        """The likeliest pieces, one after another, with their confidences. Each takes a pass."""
        chain, piece = Tree(), self.root
        while self._bridge.draft_controls.isdisjoint(chain.tokens[-1:]):
            if not (best := (await self.expand((), chain, 1, 1))[0]):
                return
            token, confidence = best[0]
            chain.add(token, len(chain) - 1, "model", 0)
            yield (piece := cast(Piece, piece.following[token])), confidence

    def learn(self, produced: Sequence[int]) -> None:
        """Take the pieces of the target's own text."""
        piece: Piece | None = self.root
        for chosen in produced:
            if not (piece and self._coupling):
                break
            for token, evidence in piece.draws.items():
                self._coupling.observe(token == chosen, evidence)
            piece = piece.following.get(chosen)

    def close(self) -> None:
        self._session.close()

    async def _draft_in_one_call(self, plan: DraftPlan) -> list[int]:
        """Without masks, healing may miss and cost a second call. So it is tried only where it is often needed."""
        context, way, size = self.transcript.context, self._ways[0], self._engine.vocab_size
        heals = self.transcript.pending.isspace() or (way and size > self._bridge.target.size)
        for given in ((), way) if heals else (way,):
            made = await self._session.draft([*context, *given], DraftPlan(plan.max_tokens + len(way) - len(given)))
            known = next((index for index, token in enumerate(made.tokens) if not 0 <= token < size), None)
            if pieces := self.pieces([*given, *made.tokens[:known]]):
                return pieces
        return []

    async def _run(self, paths: Sequence[Path]) -> dict[Path, Candidates]:
        """One pass, which gives the candidates after each of these paths and after any new one on the way to them."""
        given, new = self._given, list[Path]()
        # If the first piece has left the way that was tried, a model that takes no branches starts again.
        is_off = self._engine.max_branches == 1 and given and paths and len(given.path(paths[-1])) < len(given)
        if given is None or is_off:
            given = self._given = Tree()
            new.append(())
        for path in paths:
            node = ROOT
            for depth, token in enumerate(path, 1):
                if (child := given.child(node, token)) is None:
                    if len(given) == MAX_NODES:
                        break
                    new.append(path[:depth])
                node = given.add(token, node, "model", 0) if child is None else child
        if not new:
            return {}
        count = _SAMPLED_CANDIDATES if self._coupling else _CANDIDATES
        rows = await self._session.expand(self.transcript.context, given, len(new), count)
        return dict(zip(new, rows, strict=True))

    def _first_candidates(self, found: dict[Path, Candidates]) -> Candidates:
        """A first piece follows one way to spell the pending text, or straddles the end of that text."""
        reached: dict[Path, float] = {(): 1.0}
        options: list[tuple[float, int, Path]] = []
        inner = {way[:depth] for way in self._ways for depth in range(len(way) + 1)}
        for path in sorted(inner, key=len):
            for token, confidence in found[path]:
                chance = reached.get(path, 0) * confidence
                if (*path, token) in inner:
                    reached[(*path, token)] = chance
                else:
                    options.append((chance, token, path))
        chances: dict[int, float] = {}
        for chance, token, path in sorted(options, reverse=True):
            if self.after(self.root, token, path):
                chances[token] = chances.get(token, 0) + chance
        return [(token, chance) for token, chance in chances.items() if chance]

    def _weighed(self, parent: Piece, candidates: Candidates) -> Candidates:
        """Add what the draft model cannot know: where the target has ended a token, its grammar, and its noise."""
        least = _NEGLIGIBLE * (candidates[0][1] if candidates else 0) * (parent is not self.root or _MERGING)
        constraint, weights, texts, unlisted = self._request.constraint, {}, [], 1.0
        for token, confidence in candidates:
            if confidence < least:
                continue
            unlisted -= confidence
            if (piece := self.after(parent, token)) and (text := piece.text).tokens:
                weights[token] = confidence * (_MERGING if text.merges and not parent.text.merges else 1)
                if constraint and constraint.legal_length(text.tokens) < len(text.tokens):
                    weights[token] *= _ILLEGAL
                texts.append(text.tokens)
        total = sum(weights.values()) + max(unlisted, 0)
        chances = [weight / total for weight in weights.values()]
        if self._coupling and len(chances) > 1:
            seed, before = self._request.seed, parent.text.tokens
            chances, evidence = self._coupling.drawn(seed, self._position, before, texts, chances)
            parent.draws = dict(zip(weights, evidence, strict=True))
        return sorted(zip(weights, chances, strict=True), key=lambda each: -each[1])
