"""Gives a request its constraint. Grammars are compiled on a thread of their own, and the latest are kept."""

import asyncio
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ...api.errors import InvalidRequest, UnsupportedOption
from ...api.options import Options
from ...api.tasks import LARGE_BYTES, in_thread, offload
from ...api.tokens import Constraint
from ..controls import ControlTokens
from ..parsing.answer import AnswerLayout
from ..vocabulary import Vocabulary
from ..writer import Answer
from .lark import GAP, LarkWriter, OutputFormat, answer_format, argument_formats, argument_schema, concatenated

if TYPE_CHECKING:
    from .compiler import CompiledGrammar, Compiler

_CACHED = 64
_CACHED_CHARACTERS = 2**21  # A compiled grammar takes hundreds of bytes for each character of its Lark.
_POSITION = re.compile(r"(at )?\d+\(\d+\): ")

# The key is a request's cache_salt and its Lark. Without the salt, a cache hit would reveal another caller's schema.
_Key = tuple[str | None, str]


class Grammars:
    def __init__(
        self, vocabulary: Vocabulary, size: int, controls: ControlTokens, markers: Sequence[str], end_ids: Iterable[int]
    ) -> None:
        self._vocabulary, self._size, self._end_ids = vocabulary, size, [token for token in end_ids if token < size]
        self._reserved = {text: token for text, token in controls.ids.items() if token < size}
        self._marker_ids = {marker: self._reserved[marker] for marker in markers if marker in self._reserved}
        # With a thread of its own, a slow grammar holds up only other new grammars.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammars")
        self._cache: OrderedDict[_Key, CompiledGrammar | str] = OrderedDict()  # A string says why it failed.
        self._caching = threading.Lock()
        self._missing = [package for package in ("llguidance", "jsonschema") if find_spec(package) is None]

    def warm_up(self) -> None:
        """Indexing a large vocabulary holds the GIL for about a second, so a server does it before it serves."""
        if not self._missing:
            _ = self._compiler
            import_module(".validation", __package__)

    async def constrain(
        self, options: Options, layout: AnswerLayout, end_ids: frozenset[int]
    ) -> tuple[Constraint | None, AnswerLayout]:
        """Return the constraint, if the request needs one, and the layout that its answer has under that constraint."""
        tools = layout.tools
        if not (options.grammar_options or tools.required or tools.has_strict):
            return None, layout
        param = "tools" if tools.required or not options.grammar_options else options.grammar_options[0]
        self._check_options(options, param, end_ids)
        from .compiler import TOO_COSTLY
        from .matcher import GrammarConstraint

        texts = options.json_schema, options.regex, options.grammar, options.tools, *options.choice
        is_large, salt = sum(map(len, filter(None, texts))) > LARGE_BYTES, options.cache_salt
        answer, arguments = await in_thread(lambda: (answer_format(options), argument_formats(layout)), is_large)
        if answer:
            grammar = await self._grammar((salt, answer.alone), answer)
            begins_with_newline = not options.json_schema and grammar.may_begin_with_newline
            layout = replace(layout, gap=0 if begins_with_newline else GAP)
        lark = await offload(lambda: LarkWriter(layout, self._marker_ids).write(answer, arguments), is_large)
        try:
            grammar = await self._grammar((salt, lark), OutputFormat(param, f"{param}, as a whole,", ""))
        except InvalidRequest as error:
            # Each try of a costly grammar would take as long again.
            if arguments and TOO_COSTLY not in str(error):
                await self._raise_for_function(salt, list(arguments.values()))
            raise
        return await asyncio.to_thread(GrammarConstraint, grammar, lark, param, self._compiler.tokens, end_ids), layout

    async def check(self, constraint: Constraint, options: Options, layout: AnswerLayout, answer: Answer) -> None:
        """Raise an error if a finished answer breaks its constraint in a way that the grammar could not prevent."""
        whole, cut_by = answer.whole, self._cut_by(options, answer)
        is_ended = whole.finish_reason != "length"
        param, fault = constraint.param, await asyncio.to_thread(_json_fault, options, layout, answer)
        if fault:
            param = "tools" if whole.tool_calls else param
        elif is_ended and not whole.tool_calls and layout.tools.required:
            fault = "The answer has no call, although tool_choice requires one"
        elif is_ended and not (whole.tool_calls or options.json_schema) and options.grammar_options and cut_by:
            fault = None if await self._is_whole(constraint, options, answer) else f"The answer does not fit {param}"
        if fault and cut_by:
            raise InvalidRequest(f"{fault}. {cut_by} may have cut it short, so leave that out.", param=cut_by)
        if fault:
            raise InvalidRequest(
                f"{fault}. That cannot be enforced while the model writes, so say it in the prompt and sample again, "
                "or simplify the schema.",
                param=param,
            )

    def close(self) -> None:
        if "_compiler" in vars(self):
            with suppress(RuntimeError):  # The interpreter is ending, and the trial's process ends with it.
                self._thread.submit(self._compiler.close)
        self._thread.shutdown()

    def _check_options(self, options: Options, param: str, end_ids: frozenset[int]) -> None:
        for package in self._missing:
            raise UnsupportedOption(f"{param} needs the {package} package on the server. Install it.", param=param)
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

    def _cut_by(self, options: Options, answer: Answer) -> str | None:
        """The option that may have ended the answer before its grammar did."""
        if answer.met_stop_string:
            return "stop"
        if not set(options.stop_token_ids) <= set(self._end_ids):
            return "stop_token_ids"
        return None if options.end_id in (None, -1, *self._end_ids) else "end_id"

    async def _is_whole(self, constraint: Constraint, options: Options, answer: Answer) -> bool:
        """Whether the grammar could have ended where the answer did."""
        output = await asyncio.to_thread(answer_format, options)
        assert output
        lark, tokens = constraint.lark, answer.whole.token_ids
        if answer.met_stop_string:  # The tokens spell the stop string too, so only the text can tell.
            lark, tokens = output.alone, self._compiler.tokens(answer.whole.text.encode())
        return await asyncio.to_thread((await self._grammar((options.cache_salt, lark), output)).accepts, tokens)

    async def _raise_for_function(self, salt: str | None, formats: list[OutputFormat]) -> None:
        """If one function is at fault, raise the error that names it. A binary search finds it."""
        while len(formats) > 1:
            first, second = formats[: len(formats) // 2], formats[len(formats) // 2 :]
            formats = first if isinstance(await self._outcome((salt, concatenated(first))), str) else second
        await self._grammar((salt, formats[0].alone), formats[0])

    async def _outcome(self, key: _Key) -> "CompiledGrammar | str":
        if (found := self._cached(key)) is not None:
            return found
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._compile, key)

    async def _grammar(self, key: _Key, output: OutputFormat) -> "CompiledGrammar":
        if isinstance(found := await self._outcome(key), str):
            reason = found if output.lark else _POSITION.sub("", found)  # A place in our own Lark would only mislead.
            raise InvalidRequest(f"{output.label} {reason}", param=output.param)
        return found

    def _cached(self, key: _Key) -> "CompiledGrammar | str | None":
        with self._caching:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _compile(self, key: _Key) -> "CompiledGrammar | str":
        from .compiler import BadGrammar

        if (found := self._cached(key)) is not None:  # A request that came just before had the same one.
            return found
        try:
            found = self._compiler.compile(key[1])
        except BadGrammar as error:
            found = str(error)
        with self._caching:
            self._cache[key] = found
            while len(self._cache) > 1 and (
                len(self._cache) > _CACHED or sum(len(lark) for _, lark in self._cache) > _CACHED_CHARACTERS
            ):
                self._cache.popitem(last=False)
        return found

    @cached_property
    def _compiler(self) -> "Compiler":
        from .compiler import Compiler

        return Compiler(self._vocabulary, self._size, self._reserved, self._end_ids)


def _json_fault(options: Options, layout: AnswerLayout, answer: Answer) -> str | None:
    """Say which JSON in the answer does not fit its schema. JSON that `max_tokens` cut short is not checked."""
    from .validation import schema_fault

    whole, is_cut = answer.whole, answer.whole.finish_reason == "length"
    for call in whole.tool_calls[: -1 if is_cut else None]:
        if (schema := argument_schema(layout.tools, call.name)) and (fault := schema_fault(schema, call.arguments)):
            return f"The call of {call.name} does not fit its schema in tools: {fault}"
    if options.json_schema is None or is_cut or whole.tool_calls or layout.tools.required:
        return None
    fault = schema_fault(json.loads(options.json_schema), whole.text)
    return fault and f"The answer does not fit json_schema: {fault}"
