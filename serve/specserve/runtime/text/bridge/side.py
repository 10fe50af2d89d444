"""One model's tokenizer as a bridge needs it: in bytes, and from the middle of a text."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from ...api.tokens import matching_prefix
from ..controls import token_ids
from ..tokenizer import Tokenizer
from ..tokenizer_files import read_special_tokens
from ..vocabulary import Vocabulary

_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # as Python's `surrogateescape` writes them
_ANCHOR = "\ue000"  # No vocabulary joins this private character to the text after it.
_LONG_TEXT = 2048  # characters; from here on, the call that releases the GIL is worth its overhead
_LONGEST_STRAY = 4  # bytes in one token


class Side:
    def __init__(self, folder: Path, size: int, tokenizer: Tokenizer | None = None) -> None:
        """`size` is the model's vocabulary. The folder's `tokenizer` may be given if it has been loaded already."""
        self.size, self.tokenizer = size, tokenizer or Tokenizer(folder)
        self.backend = backend = self.tokenizer.backend
        self.chat, self.controls = self.tokenizer.chat, self.tokenizer.controls
        self.control_ids = {text: token for text, token in self.controls.ids.items() if token < size}
        self.pieces = Vocabulary(backend).token_bytes(range(size))  # by id
        for text, token in self.control_ids.items():
            self.pieces[token] = text.encode()  # A decoder may put a space before it.
        self._strays = {piece: token for token, piece in enumerate(self.pieces) if not _is_text(piece)}

        marked, bare = (backend.encode("a", add_special_tokens=adds).ids for adds in (True, False))
        self.opening: list[int] = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
        # SentencePiece puts a space before every text, so text from the middle of another must follow an anchor.
        self._anchor = "" if self.spell(token for token in bare if token < size) == b"a" else _ANCHOR
        self._anchor_ids = self._ids(self._anchor)
        self._anchor = self._anchor if self._anchor_ids else ""
        closers = self.chat.end_ids((), size) if self.chat else []
        eos = self.control_ids.get(read_special_tokens(folder).get("eos_token", ""))
        self.ends = closers if eos is None or eos in closers else [*closers, eos]  # first the one that ends a turn

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def encode(self, data: bytes, is_literal: bool = False) -> list[int]:
        """The bytes may start or end within a character. In literal text, no spelling becomes a control token."""
        tokens: list[int] = []
        for index, run in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if index % 2:
                tokens += self._encode_stray(run.encode(errors="surrogateescape"))
            elif run:
                cuts = [start + 1 for start in self.controls.starts(run)] if is_literal else []
                for start, end in pairwise([0, *cuts, len(run)]):
                    tokens += self._kept(self._ids(self._anchor + run[start:end]))
        return tokens

    def encode_each(self, pieces: Sequence[bytes]) -> list[list[int]]:
        """The same as `encode` for each piece, but much faster for a whole vocabulary."""
        texts = [self._anchor + piece.decode(errors="ignore") for piece in pieces]
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # as in `_ids`
            return list(map(self.encode, pieces))
        return [
            self._kept(encoding.ids) if _is_text(piece) else self.encode(piece)
            for piece, encoding in zip(pieces, encodings, strict=True)
        ]

    def _ids(self, text: str) -> list[int]:
        try:
            if len(text) >= _LONG_TEXT:
                return token_ids(self.backend, text)
            return list(self.backend.encode(text, add_special_tokens=False).ids)
        except Exception:  # One without an unknown token raises this for a character that it lacks.
            return []

    def _kept(self, ids: list[int]) -> list[int]:
        """Without the anchor, and without any token that the tokenizer has and the model lacks."""
        return [token for token in ids[matching_prefix(ids, self._anchor_ids) :] if token < self.size]

    def _encode_stray(self, data: bytes) -> list[int]:
        """A tokenizer takes only whole characters, so these are the longest tokens that fit, if there are any."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(start + _LONGEST_STRAY, len(data)), start, -1)
            end = next((end for end in ends if data[start:end] in self._strays), None)
            tokens += [self._strays[data[start:end]]] if end else []
            start = end or start + 1
        return tokens


def starts_character(data: bytes) -> bool:
    return not data or data[0] & 0xC0 != 0x80


def _is_text(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
