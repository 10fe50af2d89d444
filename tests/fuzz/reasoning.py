"""The streaming parser parts any text into reasoning and answer as a few lines do that see all of it at once."""

import re

from fuzz.answers import PROSE, markers_of, parsed
from fuzz.draws import Draws
from specserve.runtime.text.chat.tools import ToolUse
from specserve.runtime.text.formats import REASONING_FORMATS
from specserve.runtime.text.parsing.answer import AnswerLayout

FORMATS = list(REASONING_FORMATS.values())
_MESSAGE = re.compile(
    r"(?s)(?:(?=<\|channel\|>|<\|start\|>| to=functions\.)(.*?)(?:<\|message\|>|\Z))?(.*?)(?:<\|end\|>|\Z)"
)


def check(data):
    draws = Draws(data)
    form, stage = draws.pick(FORMATS), draws.pick(["start", "reasoning", "answer"])
    layout = AnswerLayout(form, None, ToolUse(), stage, gap=draws.pick([None, 0, 2]))
    markers = markers_of(layout)
    halves = [half for marker in markers for half in (marker[:4], marker[4:])]
    fragments = [*PROSE, *markers, *halves, *[form.opener, form.closer, form.answer_opener] * 2, "analysis", "final"]
    fragments += [" to=functions.", *(form.closer + "\n" * count for count in range(1, 4))]
    text = draws.text(PROSE[4:], 1) + draws.pick(["", form.opener]) + draws.text(fragments, 16)
    expected = _by_channel(text) if layout.has_channels else _by_markers(text, layout)
    found = parsed(layout, text, draws)
    assert found == (*expected, []), f"{text!r} at the stage {stage} gives {found!r}, not {expected!r}"


def _by_markers(text, layout):
    opener, closer = layout.reasoning.opener, layout.reasoning.closer
    if layout.stage == "answer" or (layout.stage == "start" and not text.lstrip().startswith(opener)):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(opener).partition(closer)
    return reasoning.strip(), answer.lstrip() if layout.gap is None else re.sub(rf"\A\n{{,{layout.gap}}}", "", answer)


def _by_channel(text):
    parts = {True: "", False: ""}
    for header, body in _MESSAGE.findall(text):
        words = re.split(r"\s|<\|(?:channel|start|constrain)\|>", header)
        recipients = [f"{word} " for word in words if word.startswith("to=functions.")]  # There are no tools to call.
        parts["analysis" in words and not recipients] += "".join(recipients[:1]) + body
    return parts[True].strip(), parts[False]
