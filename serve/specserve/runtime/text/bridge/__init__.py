"""Carries text between a target and a draft model that have different tokenizers.

Nothing here can change an answer. Where a tokenizer loses or respells some text, the draft only guesses worse.
"""
