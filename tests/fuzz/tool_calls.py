"""Calls that are written in a format come back as written. Of any other text, nothing is lost or invented."""

import json
import re
from dataclasses import replace

from fuzz.answers import PROSE, markers_of, parsed
from fuzz.draws import Draws
from specserve.runtime.text.chat.tools import ToolUse
from specserve.runtime.text.formats import CHANNELS, REASONING_FORMATS, TOOL_FORMATS, tool_format
from specserve.runtime.text.parsing.answer import AnswerLayout

FORMATS = [*TOOL_FORMATS.values(), tool_format("mistral", "[ARGS]"), tool_format("mistral", "[TOOL_CALLS] [")]
NAMES, UNKNOWN = ["clock", "clock.ping", "時"], "other"
_SYNTAX = [*'{}[],:;"\\', "{}", '"id": ', '"type": ', '"name": ', '"arguments": ', '"parameters": ', '"clock"', "1"]


def check(data):
    draws = Draws(data)
    form = draws.pick(FORMATS)
    reasoning = REASONING_FORMATS[CHANNELS if form.name == CHANNELS else "think"]
    tools = ToolUse(functions={name: {} for name in NAMES}, parallel=draws.flag())
    layout = AnswerLayout(reasoning, form, tools, "start")
    draws.pick([_any_text, _written_calls, _any_text, _unknown_function])(layout, draws)


def _written_calls(layout, draws):
    form, reasoning = layout.calls, layout.reasoning
    count = 1 if form.between is None else 1 + draws.below(3)
    calls = [(draws.pick(NAMES), _arguments(layout, draws)) for _ in range(count)]
    thought, before, after = (draws.text(PROSE, 3) if draws.flag() else "" for _ in range(3))
    if not form.opener:  # Such a call is the whole answer.
        before = after = ""
    text = reasoning.opener + thought + reasoning.closer if thought else ""
    text += before + _written(form, calls, draws) + after
    if not layout.tools.parallel:
        calls, after = calls[:1], ""
    found = parsed(layout, text, draws)
    assert (found[0], found[2]) == (thought.strip(), calls), f"{text!r} gives {found!r}"
    assert _ink(found[1]) == _ink(before + after), f"{text!r} gives {found!r}"


def _unknown_function(layout, draws):
    arguments = json.dumps(draws.object(lambda: draws.text(PROSE, 2)))
    text = layout.calls.write([{"name": UNKNOWN, "arguments": arguments}])
    reasoning, said, calls = parsed(layout, text, draws)
    assert (reasoning, calls) == ("", [])
    assert UNKNOWN in said, f"{text!r} gives {said!r}"
    assert said.endswith(arguments) if layout.has_channels else said == text


def _any_text(layout, draws):
    form = layout.calls
    whole = [form.write([{"name": name, "arguments": {"a": "b"}}]) for name in (*NAMES[:2], UNKNOWN)]
    heads = [form.opener + form.before + head for head in form.heads_for(NAMES[0])]
    fragments = [*PROSE, *_SYNTAX, *NAMES, *[*markers_of(layout), *whole, *heads, form.after] * 2]
    text = draws.text(fragments, 12)
    for _ in range(draws.below(3)):  # Most of the trouble is with calls that are slightly broken.
        start = draws.below(len(text) + 1)
        text = text[:start] + draws.text(fragments, 1) + text[start + draws.below(8) :]
    reasoning, said, calls = parsed(layout, text, draws)
    assert {name for name, _ in calls} <= set(NAMES)
    assert layout.tools.parallel or len(calls) <= 1
    assert _is_within(reasoning, text), f"{text!r} gives the reasoning {reasoning!r}"
    assert _is_within(said, text), f"{text!r} gives the text {said!r}"
    for _, arguments in calls:
        is_decoded = re.search(r'"(arguments|parameters)"\s*:\s*"', text)
        assert arguments in text or arguments == "{}" or is_decoded, f"{text!r} gives the arguments {arguments!r}"
    if not (layout.has_channels or text.lstrip().startswith(layout.reasoning.opener)):
        if not calls and not re.search(r"\[\s*\]", text):
            assert said == text, f"{text!r} has no call, but gives {said!r}"
        elif form.opener:
            assert said.startswith(text.partition(form.opener)[0].rstrip()), f"{text!r} gives {said!r}"


def _arguments(layout, draws):
    """In a channel's message, the marker that ends it cannot be quoted."""
    fragments = [*PROSE, *_SYNTAX, *([] if layout.has_channels else markers_of(layout) * 3)]
    data = draws.object(lambda: draws.text(fragments, 3))
    return json.dumps(data, ensure_ascii=draws.flag(), indent=draws.pick([None, 1]))


def _written(form, calls, draws):
    """As the template writes them, or as other JSON with the same meaning."""
    if not form.head.startswith("{") or draws.flag():
        return form.write({"name": name, "arguments": arguments} for name, arguments in calls)
    objects = []
    for name, arguments in calls:
        value = json.dumps(arguments, ensure_ascii=False) if draws.flag() else arguments
        members = [f'"name": {json.dumps(name)}', f'"{draws.pick(["arguments", "parameters"])}":{value}']
        members = members[::-1] if draws.flag() else members
        members.insert(draws.below(3), draws.pick(['"id": "abcdefghi"', '"type" : "function"']))
        if members[-1].endswith(arguments) and draws.flag():  # The call has begun, so no further key can undo it.
            members.append(f'"{draws.pick(["id", "index"])}": {json.dumps(draws.json(lambda: draws.text(_SYNTAX)))}')
        objects.append({"name": "", "arguments": "{" + draws.pick([",", ", ", " ,\n"]).join(members) + "}"})
    return replace(form, head="", tail="").write(objects)


def _ink(text):
    return "".join(text.split())


def _is_within(part, text):
    """Whether the text has its characters, in order. Space around a call is layout, and is not counted."""
    characters = iter(text)
    return all(character in characters for character in _ink(part))
