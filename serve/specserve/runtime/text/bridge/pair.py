"""What the two tokenizers of a pair have to do with each other, and a request's prompt for the draft."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np

from ...api.options import Options
from ..chat.messages import Message, read_messages
from ..chat.tools import read_tools
from .side import Side

_TEMPLATE_GROWTH, _SPARE_CHARACTERS = 4, 2**16  # The draft's prompt may be so much longer than the target's.


class Bridge:
    def __init__(self, target: Side, draft: Side, end_ids: Collection[int]) -> None:
        """`end_ids` are the target's. This takes a second or two for real vocabularies."""
        self.target, self.draft = target, draft
        self.to_draft, self.to_target = _matched_controls(target, draft, end_ids)
        self.draft_controls = frozenset(draft.control_ids.values())
        self.respelled = target.encode_each(draft.pieces)  # each of the draft's tokens alone, in the target's
        # The target may end a token in the middle of one of the draft's. These are those, by their bytes up to there.
        self.straddlers: dict[bytes, list[int]] = {}
        for token, (piece, parts) in enumerate(zip(draft.pieces, self.respelled, strict=True)):
            cuts = set(accumulate(len(target.pieces[part]) for part in parts[:-1]))
            if piece[-2:].isspace():  # The target may set the last space apart, once it sees the word after it.
                cuts.add(len(piece) - 1)
            for cut in cuts if token not in self.draft_controls else ():
                if 0 < cut < len(piece):
                    self.straddlers.setdefault(piece[:cut], []).append(token)
        # From the target's tokens to those of the draft that mean just the same.
        whole = ((parts[0], token) for token, parts in enumerate(self.respelled) if len(parts) == 1)
        self._twins = {ours: theirs for ours, theirs in whole if theirs not in self.draft_controls} | self.to_draft
        self._joins = _joined_bytes(target.pieces)

    def may_join(self, before: int, after: int) -> bool:
        """Whether the target's tokens up to one byte may change when another byte follows it."""
        return bool(self._joins[before << 8 | after])

    def prompt(self, prompt: str | list[Message], options: Options, ids: Sequence[int]) -> list[int]:
        """The draft's prompt for a request, whose prompt for the target is `ids`. It takes time in proportion to that.

        If the draft's template refuses the request, the draft reads the target's prompt as text. That shows it any
        tools and their results too, in the format in which the answer will call them.
        """
        if options.draft_tokens == 0:
            return []
        if not isinstance(prompt, str) and (rendered := self._rendered(prompt, options, ids)):
            return rendered + self._translated(options.input_ids)
        return self.translated_prompt(ids)

    def translated_prompt(self, ids: Sequence[int]) -> list[int]:
        opening = self.target.opening
        ids = ids[len(opening) :] if list(ids[: len(opening)]) == opening else ids
        return [*self.draft.opening, *self._translated(ids)] or [0]

    def draft_options(self, options: Options) -> Options:
        """The draft scores its tokens as the target would, but draws none. No id of the target's reaches it."""
        biases = {self._twins[token]: bias for token, bias in options.biases.items() if token in self._twins}
        kept = ("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty", "penalize_prompt")
        settings = {name: getattr(options, name) for name in (*kept, "reuse_prefix", "cache_salt")}
        return Options(top_k=1, logit_bias=json.dumps(biases) if biases else None, **settings)

    def runs(self, ids: Sequence[int]) -> Iterator[bytes | int]:
        """The target's tokens as text, between the control tokens that the draft has one of its own for.

        Any other control token is its spelling, so that the draft can read `<think>` and write `</think>`.
        """
        size = self.target.size
        for is_control, run in groupby(ids, self.to_draft.__contains__):
            if is_control:
                yield from map(self.to_draft.__getitem__, run)
            else:
                yield self.target.spell(token for token in run if token < size)

    def _translated(self, ids: Sequence[int]) -> list[int]:
        parts = ([run] if isinstance(run, int) else self.draft.encode(run, is_literal=True) for run in self.runs(ids))
        return [token for part in parts for token in part]

    def _rendered(self, prompt: list[Message], options: Options, ids: Sequence[int]) -> list[int]:
        if (chat := self.draft.chat) is None:
            return []
        messages, tools = read_messages(prompt), read_tools(options)
        most = _TEMPLATE_GROWTH * sum(len(run) for run in self.runs(ids) if isinstance(run, bytes)) + _SPARE_CHARACTERS
        # The request's variables are meant for the target's template, though the draft's may know them too.
        for attempt in dict.fromkeys([options, replace(options, chat_template_kwargs=None, reasoning_effort=None)]):
            with suppress(Exception):  # The draft's template or tokenizer must never fail a request.
                text, _ = chat.render(messages, attempt, tools, len(ids), most)
                return [token for token in chat.controls.encode(text, False) if token < self.draft.size]
        return []


def _matched_controls(target: Side, draft: Side, end_ids: Collection[int]) -> tuple[dict[int, int], dict[int, int]]:
    """From the target's control tokens to the draft's, and back. They match by spelling, or by ending an answer."""
    same = {token: draft.control_ids[text] for text, token in target.control_ids.items() if text in draft.control_ids}
    ends = [token for token in (*target.ends, *sorted(end_ids)) if token in end_ids and token < target.size]
    to_draft = dict.fromkeys(ends, draft.ends[0]) if draft.ends else {}
    to_target = dict.fromkeys(draft.ends, ends[0]) if ends else {}
    # One spelling may end the draft's answers and be a spare token to the target.
    back = {theirs: ours for ours, theirs in same.items() if theirs not in to_target or ours in ends}
    return to_draft | same, to_target | back


def _joined_bytes(pieces: Sequence[bytes]) -> bytes:
    """For each pair of bytes, whether a token holds it. Spaces always count, as what follows them can regroup them."""
    data = np.frombuffer(b"".join(pieces), np.uint8).astype(np.int32)
    is_inside = np.ones(len(data) + 1, np.bool_)
    is_inside[np.cumsum([len(piece) for piece in pieces])] = False
    joins = np.zeros((256, 256), np.bool_)
    joins[data[:-1][is_inside[1:-1]], data[1:][is_inside[1:-1]]] = True
    joins[list(b" \t\r\n")] = True
    return joins.tobytes()
