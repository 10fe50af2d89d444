"""Gives a request its constraint. Grammars are compiled on a thread of their own, and the latest are kept."""

import asyncio
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ...api.errors import InvalidRequest, UnsupportedOption
from ...api.large_work import by_size, off_loop
from ...api.options import Options
from ...api.tokens import Constraint
from ..controls import ControlTokens
from ..parsing.answer import AnswerLayout
from ..vocabulary import Vocabulary
from .lark import GAP, Form, LarkWriter, answer_form, argument_forms, in_a_row

if TYPE_CHECKING:
    from .compiler import CompiledGrammar, Compiler

_CACHED = 64
_CACHED_CHARACTERS = 2**21  # of their Lark. A compiled grammar takes hundreds of bytes for each.
_POSITION = re.compile(r"(at )?\d+\(\d+\): ")


class Grammars:
    def __init__(
        self, vocabulary: Vocabulary, size: int, controls: ControlTokens, markers: Sequence[str], end_ids: Iterable[int]
    ) -> None:
        self._vocabulary, self._size, self._end_ids = vocabulary, size, [token for token in end_ids if token < size]
        self._reserved = {text: token for text, token in controls.ids.items() if token < size}
        self._marker_ids = {marker: self._reserved[marker] for marker in markers if marker in self._reserved}
        # With a thread of its own, a slow grammar holds up only other new grammars.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammars")
        self._cache: OrderedDict[str, CompiledGrammar | str] = OrderedDict()  # A string says why it failed.
        self._caching = threading.Lock()
        self._is_installed = find_spec("llguidance") is not None

    def warm_up(self) -> None:
        """Indexing a large vocabulary holds the GIL for about a second, so a server does it before it serves."""
        if self._is_installed:
            _ = self._compiler

    async def constrain(
        self, options: Options, layout: AnswerLayout, end_ids: frozenset[int]
    ) -> tuple[Constraint | None, AnswerLayout]:
        """The constraint, if the request needs one, and the layout that its answer then has."""
        tools = layout.tools
        if not (options.grammar_options or tools.required or tools.has_strict):
            return None, layout
        param = "tools" if tools.required or not options.grammar_options else options.grammar_options[0]
        self._check(options, param, end_ids)
        from .compiler import TOO_COSTLY
        from .matcher import GrammarConstraint

        texts = options.json_schema, options.regex, options.grammar, options.tools, *options.choice
        size = sum(map(len, filter(None, texts)))
        answer, arguments = await off_loop(size, lambda: (answer_form(options), argument_forms(layout)))
        if answer:
            grammar = await self._grammar(answer.alone, answer)
            begins_with_newline = not options.json_schema and grammar.may_begin_with_newline
            layout = replace(layout, gap=0 if begins_with_newline else GAP)
        lark = await by_size(size, lambda: LarkWriter(layout, self._marker_ids).write(answer, arguments))
        try:
            grammar = await self._grammar(lark, Form(param, f"{param}, as a whole,", ""))
        except InvalidRequest as error:
            # Each try of a costly grammar would take as long again.
            if arguments and TOO_COSTLY not in str(error):
                await self._blame(list(arguments.values()))
            raise
        return await asyncio.to_thread(GrammarConstraint, grammar, lark, param, self._compiler.tokens, end_ids), layout

    def close(self) -> None:
        if "_compiler" in vars(self):
            with suppress(RuntimeError):  # The interpreter is ending, and the trial's process ends with it.
                self._thread.submit(self._compiler.close)
        self._thread.shutdown()

    def _check(self, options: Options, param: str, end_ids: frozenset[int]) -> None:
        if not self._is_installed:
            raise UnsupportedOption(f"{param} needs the llguidance package on the server. Install it.", param=param)
        if options.min_tokens:
            raise UnsupportedOption(
                f"min_tokens is {options.min_tokens}, but {param} decides where this answer may end. Leave it out.",
                param="min_tokens",
            )
        if not any(token < self._size for token in end_ids):
            raise UnsupportedOption(
                f"{param} needs an end token, and this request has none. Do not ignore the model's, or name one.",
                param=param,
            )

    async def _blame(self, forms: list[Form]) -> None:
        """If one function is at fault, raise the error that names it. Halving finds it in a few tries."""
        while len(forms) > 1:
            first, second = forms[: len(forms) // 2], forms[len(forms) // 2 :]
            forms = first if isinstance(await self._outcome(in_a_row(first)), str) else second
        await self._grammar(forms[0].alone, forms[0])

    async def _outcome(self, lark: str) -> "CompiledGrammar | str":
        if (found := self._cached(lark)) is not None:
            return found
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._compile, lark)

    async def _grammar(self, lark: str, form: Form) -> "CompiledGrammar":
        if isinstance(found := await self._outcome(lark), str):
            reason = found if form.lark else _POSITION.sub("", found)  # A place in our own Lark would only mislead.
            raise InvalidRequest(f"{form.label} {reason}", param=form.param)
        return found

    def _cached(self, lark: str) -> "CompiledGrammar | str | None":
        with self._caching:
            if lark in self._cache:
                self._cache.move_to_end(lark)
            return self._cache.get(lark)

    def _compile(self, lark: str) -> "CompiledGrammar | str":
        from .compiler import BadGrammar

        if (found := self._cached(lark)) is not None:  # A request that came just before had the same one.
            return found
        try:
            found = self._compiler.compile(lark)
        except BadGrammar as error:
            found = str(error)
        with self._caching:
            self._cache[lark] = found
            while len(self._cache) > 1 and (
                len(self._cache) > _CACHED or sum(map(len, self._cache)) > _CACHED_CHARACTERS
            ):
                self._cache.popitem(last=False)
        return found

    @cached_property
    def _compiler(self) -> "Compiler":
        from .compiler import Compiler

        return Compiler(self._vocabulary, self._size, self._reserved, self._end_ids)
