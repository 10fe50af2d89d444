"""Measuring a running server: prompts, interleaved runs, and what is made of the timings."""
