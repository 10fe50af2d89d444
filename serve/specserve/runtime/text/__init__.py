"""Text in and text out: the chat template, tokenizing, limits, detokenizing and stop strings."""
