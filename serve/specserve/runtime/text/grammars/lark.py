"""Writes the grammar of a whole answer in llguidance's Lark: free reasoning, and then calls or formatted text.

With the reasoning inside the grammar, nothing else needs to know at which token the output format begins to apply.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...api.errors import InvalidRequest
from ...api.options import MAX_GRAMMAR_LENGTH, Options
from ..chat.messages import check_values
from ..chat.tools import MAX_SCHEMA_DEPTH, ToolUse
from ..formats import CHANNELS, REASONING_FORMATS, ReasoningFormat, ToolFormat
from ..parsing.answer import AnswerLayout
from .schemas import Schema, narrowed

GAP = 2  # Models put up to this many newlines between their reasoning and their answer.
# Where a terminal swallows the start of the next one, llguidance would look for the end of the forced text for ever.
# Only a grammar that a user wrote in Lark can have such terminals.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'

_ANYTHING = "/(?s:.*)/"
# With one fixed layout, keys and punctuation are forced and so cost no round, and whitespace cannot run on for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's other settings are regular expressions, which could make such terminals too.
_SCHEMA_SWITCHES = ("whitespace_flexible", "lenient", "coerce_one_of")
_NO_ARGUMENTS = {"additionalProperties": False}
# The start of what the parser would take for one of Llama's calls, which have no opener.
_LIKE_A_BARE_CALL = r'/\s*\{\s*("(id|type)"\s*:\s*"[^"]*"\s*,\s*)*"(name"\s*:\s*"(NAMES)|parameters|arguments)"(?s:.*)/'
# llguidance's lexer takes the longest lexeme and never goes back. So where a call stands beside a schema that may begin
# alike, its JSON is cut into the same lexemes as the schema's.
_JSON_LEXEMES = re.compile(r'("[^"]*"|[{}\[\]]|[,:] )')


@dataclass(frozen=True)
class OutputFormat:
    """The format that a request asks for its answer, or for one function's arguments."""

    param: str
    label: str  # how an error names it
    body: str  # the right-hand side of a Lark rule
    lark: str = ""  # the whole grammar, if the request gave one

    @property
    def alone(self) -> str:
        """A whole grammar that has only this format."""
        return self.lark or f"start: {self.body}"


def answer_format(options: Options) -> OutputFormat | None:
    if options.json_schema is not None:
        check_values(schema := json.loads(options.json_schema), "json_schema", MAX_SCHEMA_DEPTH)
        return OutputFormat("json_schema", "json_schema", _json(schema, "json_schema"))
    if options.regex is not None:
        from llguidance import regex_to_lark

        if (len(options.regex) - len(options.regex.rstrip("\\"))) % 2:  # regex_to_lark would drop it.
            raise InvalidRequest("regex ends with a lone backslash. Double it, or leave it out.", param="regex")
        return OutputFormat("regex", "regex", f"/{regex_to_lark(options.regex, '')}/" if options.regex else '""')
    if options.grammar is not None:
        lark = options.grammar + NO_FORCING
        return OutputFormat("grammar", "grammar", f"%lark {{\n{lark}}}", lark)
    if (size := sum(map(len, options.choice))) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequest(f"choice has {size} characters; send at most {MAX_GRAMMAR_LENGTH}.", param="choice")
    if options.choice:  # As one terminal, the choices are a single lexeme however many there are.
        return OutputFormat("choice", "choice", f"CHOICE\nCHOICE: {' | '.join(map(_literal, options.choice))}")
    return None


def argument_schema(tools: ToolUse, name: str) -> Schema | None:
    """Where the model may choose not to call, only a strict function is held to its schema."""
    function = tools.functions[name]
    if not (tools.required or function.get("strict")):
        return None
    return {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}


def argument_formats(layout: AnswerLayout) -> dict[str, OutputFormat]:
    """The format of each function's arguments, by the function's name."""
    formats = {}
    for name in layout.tools.functions:
        schema = argument_schema(layout.tools, name) or {"type": "object"}
        if schema["type"] != "object":
            raise InvalidRequest(f"tools has {name}, whose parameters must have the type object.", param="tools")
        formats[name] = OutputFormat("tools", f"tools has {name}, whose schema", _json(schema, "tools"))
    return formats


def concatenated(formats: Sequence[OutputFormat]) -> str:
    """A grammar that compiles only if each of these does."""
    rules = {f"format_{index}": each.body for index, each in enumerate(formats)}
    return "\n".join([f"start: {' '.join(rules)}", *(f"{name}: {body}" for name, body in rules.items())])


class LarkWriter:
    def __init__(self, layout: AnswerLayout, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the id of each marker that is a single token."""
        self._layout, self._marker_ids = layout, marker_ids
        self._markers = [marker for each in (layout.reasoning, layout.calls) if each for marker in each.markers]
        self._rules: list[str] = []

    def write(self, answer: OutputFormat | None, arguments: Mapping[str, OutputFormat]) -> str:
        layout, calls = self._layout, self._layout.calls
        reasoning = REASONING_FORMATS[CHANNELS] if layout.has_channels else layout.reasoning
        reasoning = None if layout.stage == "answer" else reasoning
        if answer and not (reasoning or calls):
            return answer.alone
        opener, choices = self._spell(reasoning.answer_opener if reasoning else ""), []
        if calls:
            self._write_calls(calls, arguments, beside_json=answer is not None)
        if not layout.tools.required:
            choices.append(f"{opener} {self._rule('answer', answer.body) if answer else self._free_text(calls)}")
        if calls and calls.opener and not (answer or layout.tools.required):
            if calls.opener in self._marker_ids:
                choices.append(f"TEXT? {self._spell(calls.opener)} calls")
            else:  # Further on in the text, a plain opener would only be quoted.
                choices.append(self._rule("OPENER", rf"/\s*/ {_literal(calls.opener)}") + " calls")
        elif calls:
            tag = self._marker_ids.get(calls.markers[0]) if calls.name != CHANNELS else None
            choices.append(f"{self._spell(calls.opener) or (f'<[{tag}]>?' if tag is not None else '')} calls")
        thinking = self._reasoning(reasoning) if reasoning else ""
        return "\n".join([f"start: {thinking} ({' | '.join(choices)})", f"TEXT: {_ANYTHING}", *self._rules])

    def _reasoning(self, reasoning: ReasoningFormat) -> str:
        gap = GAP if self._layout.gap is None else self._layout.gap
        rest = self._text_until(reasoning.closer, "reasoning")
        # Free text may begin with newlines itself.
        is_free = self._layout.gap is None and not self._layout.tools.required and self._layout.calls
        if gap and not reasoning.answer_opener and not (is_free and self._layout.calls and self._layout.calls.opener):
            rest += f" /\\n{{1,{gap}}}/?"
        return rest if self._layout.stage == "reasoning" else f"({self._spell(reasoning.opener)} {rest})?"

    def _free_text(self, calls: ToolFormat | None) -> str:
        if calls and not calls.opener and calls.name != CHANNELS:
            names = "|".join(re.sub("[./]", r"\\\g<0>", name) for name in self._layout.tools.functions)
            return self._rule("NO_CALL", f"TEXT & ~{_LIKE_A_BARE_CALL.replace('NAMES', names)}") + "?"
        if calls and calls.opener and calls.opener not in self._marker_ids:
            return self._rule("NO_CALL", "TEXT & ~(OPENER TEXT)") + "?"
        return "TEXT?"

    def _write_calls(self, calls: ToolFormat, arguments: Mapping[str, OutputFormat], beside_json: bool) -> None:
        heads = []
        for index, (name, schema) in enumerate(arguments.items()):
            rule = self._rule(f"arguments_{index}", schema.body)
            # With one spelling, more of a required call is forced.
            spellings = [calls.head_for(name)] if self._layout.tools.required else calls.heads_for(name)
            heads += [f"{self._spell(head, beside_json)} {rule}" for head in spellings]
        self._rule("call", f"({' | '.join(heads)}) {self._spell(calls.tail)}")
        more = f"({self._spell(calls.between)} call)*" if calls.between and self._layout.tools.parallel else ""
        self._rule("calls", f"{self._spell(calls.before)} call {more} {self._spell(calls.after)}")

    def _text_until(self, ending: str, name: str) -> str:
        """Lark for any text, up to and including the first occurrence of `ending`."""
        marker = next(marker for marker in self._markers if ending.startswith(marker))
        if marker in self._marker_ids:
            return f"TEXT? {self._spell(ending)}"
        self._rule(f"{name}[lazy]", f"TEXT {_literal(marker)}")
        return f"{name} {self._spell(ending.removeprefix(marker))}"

    def _spell(self, text: str, as_json: bool = False) -> str:
        lexemes = re.split(f"({'|'.join(map(re.escape, self._markers))})", text)
        if as_json:
            lexemes = [
                part for each in lexemes for part in ([each] if each in self._markers else _JSON_LEXEMES.split(each))
            ]
        ids = self._marker_ids
        return " ".join(f"<[{ids[each]}]>" if each in ids else _literal(each) for each in lexemes if each)

    def _rule(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name


def _json(schema: Schema, param: str) -> str:
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict) or not all(key in _SCHEMA_SWITCHES and isinstance(own[key], bool) for key in own):
        raise InvalidRequest(
            f"{param} has the x-guidance {json.dumps(own)[:100]}, which may only set {', '.join(_SCHEMA_SWITCHES)} "
            "to true or false. Leave the rest out.",
            param=param,
        )
    settings = own if own.get("whitespace_flexible") else _JSON_LAYOUT | own
    text = json.dumps(narrowed(schema, param) | {"x-guidance": settings}, ensure_ascii=False)
    # To check the first of these, the jsonschema package would match the patterns with no bound on its time.
    if own.get("lenient") and '"unevaluatedProperties":' in text and '"patternProperties":' in text:
        raise InvalidRequest(
            f"{param} has unevaluatedProperties beside patternProperties, which can be neither enforced nor checked. "
            "Use additionalProperties.",
            param=param,
        )
    return f"%json {text}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
