"""Grammars on an engine that masks by itself with llguidance. "Upstream" is TensorRT-LLM's LLM API, or vLLM."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from ..api.errors import ServerError, UnsupportedOption
from ..api.manifest import Manifest
from ..api.tokens import Constraint, TokenRequest
from ..text.grammars.compiler import cause
from ..text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Guidance:
    """Upstream builds its matchers from a transformers tokenizer, and ends a grammar only with its eos_token.

    We write that tokenizer ourselves, since a checkpoint's own may need remote code or name no end token.
    """

    def __init__(self, root: Path, manifest: Manifest, engine: str) -> None:
        self._engine = engine
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._tokenizer: LLTokenizer | None = None  # the same as upstream's, or None if there can be no grammars
        try:
            self._write_tokenizer(root / manifest.tokenizer, manifest)
        except (OSError, ValueError) as error:
            self.give_up(error)

    @property
    def folder(self) -> str | None:
        """The tokenizer to give upstream, or None if there can be no grammars."""
        return self._folder.name if self._folder else None

    def check_for(self, request: TokenRequest) -> "GrammarCheck":
        """Compile the grammar as upstream will. An engine without guided decoding would ignore it."""
        constraint, options = request.constraint, request.options
        assert constraint
        if self._tokenizer is None:
            raise UnsupportedOption(
                f"{constraint.param} needs a grammar, and {self._engine} has no guided decoding for this model. "
                "See the server's log, or use another backend.",
                param=constraint.param,
            )
        for name, tokens in (("end_id", [options.end_id]), ("stop_token_ids", options.stop_token_ids)):
            for token in request.end_ids.intersection(tokens):
                if not self._tokenizer.is_special_token(token):  # It could end the answer in the middle of its grammar.
                    raise UnsupportedOption(
                        f"{name} has {token}, a token of ordinary text, which {self._engine} cannot keep out of "
                        f"an answer that follows {constraint.param}. Leave it out, or name a special token.",
                        param=name,
                    )
        return GrammarCheck(self._tokenizer, constraint, request.end_ids, self._engine)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _write_tokenizer(self, source: Path, manifest: Manifest) -> None:
        ours, size = Tokenizer(source, manifest.chat), manifest.target.vocab_size
        description = json.loads(ours.backend.to_str())
        added = description["added_tokens"] = [each for each in description["added_tokens"] if each["id"] < size]
        for each in added:  # Free text must not match a marker, such as the one that ends the reasoning.
            each["special"] |= each["content"] in ours.controls.ids or each["id"] in manifest.end_ids
        ends = {each["content"]: each["id"] for each in added if each["id"] in manifest.end_ids}
        if not ends:
            raise ValueError(f"None of the end tokens {manifest.end_ids} is one of the tokenizer's added tokens.")
        end, text = next(iter(ends)), json.dumps(description)
        self._tokenizer = LLTokenizer(text, n_vocab=size, eos_token=ends[end])
        self._folder = tempfile.TemporaryDirectory(prefix="specserve-tokenizer-")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
        Path(self._folder.name, "tokenizer.json").write_text(text)
        Path(self._folder.name, "tokenizer_config.json").write_text(json.dumps(settings))

    def give_up(self, error: BaseException) -> None:
        log.warning("Grammars will be refused, because %s cannot guide this model: %s", self._engine, error)
        self.close()
        self._folder = self._tokenizer = None


class GrammarCheck:
    """Follows one answer, because upstream decodes on without a mask if a matcher fails inside a CUDA graph.

    The request's own constraint cannot check this, since it may tokenize forced text differently from upstream.
    """

    def __init__(self, tokenizer: LLTokenizer, constraint: Constraint, end_ids: frozenset[int], engine: str) -> None:
        self.lark = constraint.lark  # what upstream is given
        # Upstream's matcher knows one end token, so the grammar names the others. Making them optional allows that one.
        if others := sorted(token for token in end_ids - {tokenizer.eos_token} if token < tokenizer.vocab_size):
            ending = f"<[{','.join(map(str, others))}]>{'?' * (tokenizer.eos_token in end_ids)}"
            self.lark = f"start: answer {ending}\nanswer: %lark {{\n{constraint.lark}\n}}"
        self._param, self._engine = constraint.param, engine
        self._matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(constraint.lark), log_level=0)
        if self._matcher.is_error():
            raise UnsupportedOption(
                f"{self._param} cannot be used by {engine}: {cause(self._matcher.get_error())}. "
                "Leave that part out, or use another backend.",
                param=self._param,
            )

    def follow(self, tokens: list[int], end: Sequence[int]) -> bool:
        """Check the next tokens, and the end token if one came after them. Return whether the grammar is complete."""
        matcher = self._matcher
        is_legal = not tokens or matcher.try_consume_tokens(tokens) == len(tokens)
        if not is_legal or (end and not matcher.is_accepting() and not matcher.validate_tokens(list(end))):
            raise ServerError(f"{self._engine}'s answer broke the grammar of {self._param}. See the server's log.")
        return matcher.is_stopped() and matcher.is_accepting()
