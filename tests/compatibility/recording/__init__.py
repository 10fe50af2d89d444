"""Writes the fixtures and pins with the release's own code. No test imports this."""
