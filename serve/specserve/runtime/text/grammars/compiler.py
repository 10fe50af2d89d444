"""Compiles grammars with llguidance, for one vocabulary."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..vocabulary import Vocabulary
from .tokens import GrammarTokens
from .trial import Trial

# They bound the work of one mask, which is done between two passes. The others keep llguidance's defaults.
_LIMITS: dict[str, Any] = {"max_lexer_states": 50_000}
TOO_COSTLY = "is too costly"
_REFUSED_ATTRIBUTES = {
    "stop": "cannot be rolled back after a draft. Use [lazy]",
    "max_tokens": "cannot be rolled back after a draft. Bound the length in a regular expression",
    "temperature": "applies to the whole answer here. Set it in the request",
}
# As one pattern, these two would read the rest of a line again for each bracket that is opened in it.
_ATTRIBUTES = re.compile(r"(?m)(?:^|%lark\s*\{)[ \t]*[\w?!-]+[ \t]*\[([^\]\n]*)")
_REFUSED = re.compile(rf"\b({'|'.join(_REFUSED_ATTRIBUTES)})[ \t]*=")


class BadGrammar(Exception):
    """Its message is the rest of a sentence about the grammar."""


class CompiledGrammar:
    """Copies of a matcher share its lexer's states, and so its limit on them. Once that is spent, all of them fail."""

    def __init__(self, build: Callable[[], Any], newline: list[int]) -> None:
        self._build, self._start = build, build()
        if not self._start.is_error():
            self._start.compute_bitmask()
        if self._start.is_error():
            raise BadGrammar(f"cannot be used: {cause(self._start.get_error())}. Mend it, or leave that part out.")
        self.may_begin_with_newline = bool(self.matcher().validate_tokens(newline))

    def matcher(self) -> Any:
        """At the grammar's start."""
        return self._start.deep_copy()

    def accepts(self, tokens: list[int]) -> bool:
        matcher = self.own_matcher()
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    def own_matcher(self) -> Any:
        """With a lexer that no other request has."""
        return self._build()

    def renewed_matcher(self) -> Any:
        """With a new lexer, which later requests get too."""
        self._start = self._build()
        return self.matcher()


class Compiler:
    """For one thread."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, reserved: Mapping[str, int], end_ids: Collection[int]
    ) -> None:
        """No text can match a `reserved` token or an end token."""
        self.tokens = GrammarTokens(vocabulary, size, {*reserved.values(), *end_ids}, min(end_ids, default=0))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.tokens))
        self._trial = Trial(size, reserved, _LIMITS)

    def compile(self, lark: str) -> CompiledGrammar:
        grammar = LLMatcher.grammar_from_lark(lark)
        if fault := self._trial.fault(grammar):
            raise BadGrammar(f"{TOO_COSTLY}: {fault}. Simplify it.")
        build = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        compiled = CompiledGrammar(build, self.tokens(b"\n"))
        for attributes in _ATTRIBUTES.finditer(lark):
            if found := _REFUSED.search(attributes[1]):
                raise BadGrammar(f"uses {found[1]}=, which {_REFUSED_ATTRIBUTES[found[1]]}.")
        return compiled

    def close(self) -> None:
        self._trial.close()


def cause(error: str) -> str:
    """llguidance's message goes on to quote the grammar and its own state."""
    first = error.partition("\n")[0].replace("failed to compile JSON schema: ", "")
    first = first.replace("NoExtensionBias", "no token can follow")
    return first.rstrip(".")[:300] + (f" ({found[1]})" if (found := re.search("\nerror: (.{1,300})", error)) else "")
