"""Parses an answer in every way that it could arrive, for the targets `tool_calls` and `reasoning`."""

import re
from itertools import pairwise

from specserve.runtime.api.results import Chunk
from specserve.runtime.text.parsing.answer import AnswerParser

PROSE = ["Yes", "so.", "é", "時", " ", "\n", "\n\n", "\t", "\u2003"]


def markers_of(layout):
    return list(dict.fromkeys(marker for each in (layout.reasoning, layout.calls) if each for marker in each.markers))


def parsed(layout, text, draws):
    """The reasoning, text and calls. They must not depend on the cuts, or on whether each marker is a token."""
    marks = {marker: chr(0xD800 + index) for index, marker in enumerate(markers_of(layout))}

    def marked(text):
        return re.sub("|".join(map(re.escape, marks)), lambda match: marks[match[0]], text)

    whole = _fed(AnswerParser(layout, str, {}), [text])
    for mark, spellings in ((str, {}), (marked, {ord(mark): marker for marker, mark in marks.items()})):
        stream = mark(text)
        cuts = sorted(draws.below(len(stream) + 1) for _ in range(4))
        pieces = [stream[start:end] for start, end in pairwise([0, *cuts, len(stream)])]
        for each in (pieces, stream) if mark is str else (pieces,):
            found = _fed(AnswerParser(layout, mark, spellings), each)
            assert found == whole, f"{list(each)!r} gives {found!r}, but {text!r} gives {whole!r}"
    return whole


def _fed(parser, texts):
    pieces = [*map(parser.feed, texts), parser.feed("", is_last=True)]
    whole = Chunk.joined([Chunk(each.text, reasoning=each.reasoning, tool_calls=each.tool_calls) for each in pieces])
    assert [call.index for call in whole.tool_calls] == list(range(len({call.id for call in whole.tool_calls})))
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]
