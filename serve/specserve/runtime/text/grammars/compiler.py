"""Compiles grammars with llguidance, for one vocabulary."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..vocabulary import Vocabulary
from .tokens import GrammarTokens
from .trial import Trial

# They bound the work of one mask, which is done between two passes. The others keep llguidance's defaults.
_LIMITS: dict[str, Any] = {"max_lexer_states": 50_000}
_REFUSED_ATTRIBUTES = {
    "stop": "cannot be rolled back after a draft. Use [lazy]",
    "max_tokens": "cannot be rolled back after a draft. Bound the length in a regular expression",
    "temperature": "applies to the whole answer here. Set it in the request",
}
_REFUSED = re.compile(rf"(?m)^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\b({'|'.join(_REFUSED_ATTRIBUTES)})[ \t]*=")


class BadGrammar(Exception):
    """Its message is the rest of a sentence about the grammar."""


class Compiler:
    """For one thread."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, reserved: Mapping[str, int], end_ids: Collection[int]
    ) -> None:
        """No text can match a `reserved` token or an end token."""
        self.tokens = GrammarTokens(vocabulary, size, {*reserved.values(), *end_ids}, min(end_ids, default=0))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.tokens))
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
        if found := _REFUSED.search(lark):
            raise BadGrammar(f"uses {found[1]}=, which {_REFUSED_ATTRIBUTES[found[1]]}.")
        return matcher

    def may_begin_with_newline(self, matcher: Any) -> bool:
        return bool(matcher.deep_copy().validate_tokens(self.tokens(b"\n")))

    def close(self) -> None:
        self._trial.close()


def cause(error: str) -> str:
    """llguidance's message goes on to quote the grammar and its own state."""
    first = error.partition("\n")[0].replace("failed to compile JSON schema: ", "")
    return first.rstrip(".")[:300] + (f" ({found[1]})" if (found := re.search("\nerror: (.+)", error)) else "")
