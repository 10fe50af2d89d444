"""Text in and text out: chat templates, tokenizing, grammars, detokenizing, stop strings, reasoning and tool calls."""
