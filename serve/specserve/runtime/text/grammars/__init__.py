"""Structured output: a request's schema, pattern or tools become one Lark grammar, which llguidance enforces."""
