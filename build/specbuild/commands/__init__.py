"""Subcommands that take a recipe."""
