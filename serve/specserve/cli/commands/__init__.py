"""Subcommands that talk to a running server."""
