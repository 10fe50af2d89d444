"""Structured output: a request's schema, pattern or tools become one Lark grammar, and llguidance masks by it."""

from .service import Grammars

__all__ = ["Grammars"]
