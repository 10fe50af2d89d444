"""Outputs that go on and on in one way, as those of a model that is stuck do."""

from specserve.runtime.api.limits import MAX_TOOLS
from specserve.runtime.text.chat.tools import ToolUse
from specserve.runtime.text.formats import CHANNELS, REASONING_FORMATS, TOOL_FORMATS
from specserve.runtime.text.parsing.answer import AnswerLayout, AnswerParser

_OPEN = '<tool_call>{"name": "clock", "arguments": '
# The format of its calls, how it starts, and what it then repeats.
LONG_ANSWERS = {
    "reasoning": ("hermes", "<think>", "Hmm, so. "),
    "space in the reasoning": ("hermes", "<think>Hmm", " \n"),
    "space in the text": ("hermes", "Yes", " \n"),
    "space before anything": ("hermes", "", " \n"),
    "near-markers in the reasoning": ("hermes", "<think>", "</thin<</think "),
    "near-markers in the text": ("hermes", "", "<tool_cal<<tool_call "),
    "openers without calls": ("hermes", "", '<tool_call>{"name": "other" '),
    "calls": ("hermes", "", _OPEN + "{}}</tool_call>\n"),
    "calls in one list": ("mistral", "[TOOL_CALLS][", '{"name": "clock", "arguments": {}}, '),
    "an unclosed string": ("hermes", _OPEN + '{"a": "', 'word \\" '),
    "an unclosed list": ("hermes", _OPEN + '{"a": [', "1, "),
    "nesting": ("hermes", _OPEN + '{"a": ', '[{"a":'),
    "arguments before the name": ("hermes", '<tool_call>{"arguments": {"a": [', '"b", '),
    "a name": ("mistral", "[TOOL_CALLS]", "clock"),
    "keys": ("llama3", "{", '"id": "a", '),
    "a call that is held back": ("llama3", '{"name": "clock", "parameters": {"a": [', "1, "),
    "messages": (CHANNELS, "", "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"),
    "a header": (CHANNELS, "<|channel|>", "to=a "),
}


def parser_for(form):
    tools = ToolUse(functions={name: {} for name in [*map(str, range(MAX_TOOLS - 1)), "clock"]})
    reasoning = REASONING_FORMATS[CHANNELS if form == CHANNELS else "think"]
    return AnswerParser(AnswerLayout(reasoning, TOOL_FORMATS[form], tools, "start"), str, {})
