"""A scripted model. Given tools, it reasons and asks for the weather. Otherwise it gives one answer."""

from support.talkers import write_talker

REASONING, ARGUMENTS, ANSWER = "I should look it up.", '{"city": "Oslo"}', "It rains in Oslo."
_THOUGHT = ["<think>", "I should", " look it up.", "</think>"]
_CALL = ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": ', '"Oslo"}', "}\n", "</tool_call>"]


def write_forecaster(folder):
    scripts = [["<|call|>", *_THOUGHT, *_CALL, "<|end|>"], ["<|plain|>", "It rains", " in Oslo.", "<|end|>"]]
    return write_talker(folder, scripts)
