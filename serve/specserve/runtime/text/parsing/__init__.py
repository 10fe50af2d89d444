"""Splits a chat answer into reasoning, text and tool calls as it streams.

Each parser is a generator that reads from a `Reader`, and waits wherever the text so far cannot decide. So how the
stream is cut can change when a piece comes out, but never what comes out.
"""
