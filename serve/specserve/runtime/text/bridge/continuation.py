"""From the draft's tokens to the target's: the text that a draft proposes, as the target would write it."""

from collections.abc import Sequence
from dataclasses import dataclass

from .pair import Bridge
from .side import starts_character

_LOOK_BACK, _LONGEST_LOOK_BACK = 2, 6  # tokens; it goes further only to find the start of a character


@dataclass(slots=True)
class Continuation:
    """Some text after the target's last token. More text can change only the tokens of its `open` end."""

    tokens: tuple[int, ...] = ()  # the target's
    fixed: int = 0  # how many of them come before the open end
    open: bytes = b""
    before: bytes = b""  # the end of the sequence, for as long as the open end touches it
    # The target's last token would have taken some of this text in. It did not, so the text is probably wrong.
    merges: bool = False

    @classmethod
    def after(cls, bridge: Bridge, sequence: Sequence[int]) -> "Continuation":
        target, before = bridge.target, b""
        for count, token in enumerate(reversed(sequence[-_LONGEST_LOOK_BACK:])):
            if token >= target.size or target.pieces[token].decode(errors="replace") in target.control_ids:
                break
            if count >= _LOOK_BACK and starts_character(before):
                break
            before = target.pieces[token] + before
        return cls(before=before)

    def extended(self, bridge: Bridge, token: int, skipped: int = 0) -> "Continuation | None":
        """With one more of the draft's tokens, less its first bytes. None if that means nothing to the target."""
        tokens = self.tokens
        if token in bridge.draft_controls:
            control = bridge.to_target.get(token)
            return None if control is None else Continuation((*tokens, control), len(tokens) + 1, merges=self.merges)
        if not (piece := bridge.draft.pieces[token][skipped:]):
            return None
        last = self.open or self.before
        if starts_character(piece) and not (skipped or (last and bridge.may_join(last[-1], piece[0]))):
            return Continuation((*tokens, *bridge.respelled[token]), len(tokens), piece, merges=self.merges)
        text, target = self.open + piece, bridge.target
        made, merges = target.encode(self.before + text), self.merges
        if self.before:
            start, length = len(made), 0
            while start and length < len(text):
                start -= 1
                length += len(target.pieces[made[start]])
            made = target.encode(text) if (merges := length != len(text)) else made[start:]
        return Continuation((*tokens[: self.fixed], *made), self.fixed, text, self.before, merges)
