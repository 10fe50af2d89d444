"""Compiles grammars with llguidance, for one vocabulary."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..vocabulary import Vocabulary
from .trial import Trial

# They bound the work of one mask, which is done between two passes. The others keep llguidance's defaults.
_LIMITS: dict[str, Any] = {"max_lexer_states": 50_000}
_CANONICAL_BYTES = 256  # Only the first of the forced tokens is used each time, so the rest need not be the usual ones.
_SEPARATOR = "\x02"  # No vocabulary joins it to what follows.
_NO_ROLLBACK = re.compile(r"(?m)^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens)[ \t]*=")


class BadGrammar(Exception):
    """Its message is the rest of a sentence about the grammar."""


class Compiler:
    """For one thread."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, reserved: Mapping[str, int], end_ids: Collection[int]
    ) -> None:
        """No text can match a `reserved` token or an end token."""
        self.end_id = min(end_ids, default=0)
        self._tokens = _Tokens(vocabulary, size, {*reserved.values(), *end_ids}, self.end_id)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._tokens))
        self._trial = Trial(size, reserved, _LIMITS)

    def compile(self, lark: str) -> Any:
        """A matcher at the grammar's start."""
        grammar = LLMatcher.grammar_from_lark(lark)
        if fault := self._trial.fault(grammar):
            raise BadGrammar(f"is too costly: {fault}. Simplify it.")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise BadGrammar(f"cannot be used: {cause(matcher.get_error())}. Mend it, or leave that part out.")
        if _NO_ROLLBACK.search(lark):
            raise BadGrammar("uses stop= or max_tokens=, which cannot be rolled back after a draft. Use [lazy].")
        return matcher

    def may_begin_with_newline(self, matcher: Any) -> bool:
        return bool(matcher.deep_copy().validate_tokens(self._tokens(b"\n")))

    def close(self) -> None:
        self._trial.close()


def cause(error: str) -> str:
    """llguidance's message goes on to quote the grammar and its own state."""
    first = error.partition("\n")[0].replace("failed to compile JSON schema: ", "")
    return first.rstrip(".")[:300] + (f" ({found[1]})" if (found := re.search("\nerror: (.+)", error)) else "")


class _Tokens:
    """The vocabulary as llguidance takes it. Its own reading of tokenizer.json differs between its releases."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, reserved: set[int], end_id: int) -> None:
        self.eos_token_id, self.tokens = end_id, vocabulary.token_bytes(range(size))
        self.special_token_ids = [token for token in sorted(reserved) if token < size]
        self._backend, self._reserved = vocabulary.backend, reserved
        self._by_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, and if possible those that the model is used to."""
        head = data[:_CANONICAL_BYTES].decode(errors="ignore")
        wanted = head.encode()
        for lead in ("", _SEPARATOR):  # SentencePiece puts a space before a text's first word.
            ids = self._backend.encode(lead + head, add_special_tokens=False).ids
            spelled = b""
            for count, token in enumerate(reversed(ids), 1):
                if token in self._reserved or token >= len(self.tokens):
                    break
                if (spelled := self.tokens[token] + spelled) == wanted:
                    return [*ids[-count:], *self._one_by_one(data[len(wanted) :])]
        return self._one_by_one(data)

    def _one_by_one(self, data: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
