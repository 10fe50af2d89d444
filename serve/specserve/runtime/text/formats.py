"""How each family of models writes its reasoning and its tool calls, and how to recognize it from a chat template."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

# The point that the answer has reached when the prompt ends: before any reasoning, within it, or after it.
Stage = Literal["start", "reasoning", "answer"]

# A request's other options decide these variables of a template, so `chat_template_kwargs` may not set them.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

CHANNEL, MESSAGE, START, END, CONSTRAIN = "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"
_CHANNEL_MARKERS = CHANNEL, MESSAGE, START, END, CONSTRAIN
_NAME = "NAME"


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str
    markers: tuple[str, ...]  # Each of these is one token in most vocabularies, and plain text in others.
    answer_opener: str = ""


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `opener before call between call after`, and each as `head arguments tail`."""

    name: str
    opener: str
    markers: tuple[str, ...]
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    before: str = ""
    between: str | None = None  # None if an answer holds only one call
    after: str = ""
    end_token: str = ""  # It follows a call, and not every checkpoint lists it among its end tokens.
    has_short_ids: bool = False  # A call's id must be nine letters and digits.
    other_heads: tuple[str, ...] = ()  # The model writes these too.
    # Its markers are ordinary text, which an answer may quote. So calls count only where they are the whole answer.
    has_plain_markers: bool = False

    def head_for(self, name: str) -> str:
        return self.head.replace(_NAME, name)

    def heads_for(self, name: str) -> list[str]:
        return [head.replace(_NAME, name) for head in (self.head, *self.other_heads)]

    def write(self, functions: Iterable[dict[str, Any]]) -> str:
        def call(name: str, arguments: Any) -> str:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            return self.head_for(name) + text + self.tail

        between = "\n" if self.between is None else self.between
        return self.opener + self.before + between.join(call(**each) for each in functions) + self.after


_TAGS = "<tool_call>", "</tool_call>"
_MISTRAL_MARKERS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
CHANNELS = "gpt-oss"  # In this format, reasoning, text and calls are all messages with a header.

TOOL_FORMATS = {
    each.name: each
    for each in (
        ToolFormat(
            "hermes", _TAGS[0], _TAGS, before="\n", between="\n</tool_call>\n<tool_call>\n", after="\n</tool_call>"
        ),
        ToolFormat(
            *("llama3", "", ("<|python_tag|>",), '{"name": "NAME", "parameters": '),
            end_token="<|eom_id|>",
            other_heads=('{"type": "function", "name": "NAME", "parameters": ',),
        ),
        ToolFormat(
            "mistral", "[TOOL_CALLS]", _MISTRAL_MARKERS, before="[", between=", ", after="]", has_short_ids=True
        ),
        ToolFormat(
            *(CHANNELS, "", _CHANNEL_MARKERS, f"{CHANNEL}commentary to=functions.NAME {CONSTRAIN}json{MESSAGE}"),
            tail="",
            end_token="<|call|>",
        ),
        ToolFormat("smollm2", _TAGS[0], _TAGS, before="[", between=", ", after="]</tool_call>"),
    )
}
REASONING_FORMATS = {
    each.name: each
    for each in (
        ReasoningFormat("think", "<think>", "</think>", ("<think>", "</think>")),
        ReasoningFormat("mistral", "[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
        ReasoningFormat(
            *(CHANNELS, f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", _CHANNEL_MARKERS),
            answer_opener=f"{CHANNEL}final{MESSAGE}",
        ),
    )
}

# A template has the first format whose pattern matches its source or its rendering of a call. The entry `none` is for
# models that put XML inside the same tags.
_TOOL_SIGNS = {
    CHANNELS: r"(?s)<\|channel\|>.*to=\W*functions\.",
    "mistral": r"\[TOOL_CALLS\]",
    "none": r"<function=|<arg_key>",
    "hermes": r'<tool_call>(\s|\\n)*\{\s*\\?"(name|arguments)\\?"',
    "smollm2": r"<tool_call>\s*\[|named SmolLM, trained by Hugging Face<",
    "llama3": r'\{"name": "probe", "parameters": \{"key"',
}
_REASONING_SIGNS = {CHANNELS: r"<\|channel\|>(analysis|final)", "mistral": r"\[THINK\]", "think": r"</?think>"}


def tool_format(name: str, evidence: str) -> ToolFormat | None:
    """`name` is the recipe's. `evidence` is the templates' text, and what they make of a conversation with a call."""
    found = TOOL_FORMATS.get(_detected(_TOOL_SIGNS, evidence) if name == "auto" else name)
    if found is TOOL_FORMATS["mistral"] and "[ARGS]" in evidence:  # from Mistral Small 3.2 on
        return replace(found, head="NAME[ARGS]", tail="", before="", between=found.opener, after="")
    if found is TOOL_FORMATS["mistral"] and "[TOOL_CALLS] [" in evidence:  # with a SentencePiece vocabulary
        return replace(found, before=" [")
    return found


def reasoning_format(name: str, evidence: str) -> ReasoningFormat | None:
    return REASONING_FORMATS.get(_detected(_REASONING_SIGNS, evidence) if name == "auto" else name)


def _detected(signs: dict[str, str], evidence: str) -> str:
    return next((name for name, sign in signs.items() if re.search(sign, evidence)), "none")
