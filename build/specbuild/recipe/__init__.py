"""The recipe: its keys, and reading one from a file."""

from .loading import load_recipe, parse_recipe
from .schema import ModelSpec, Recipe

__all__ = ["ModelSpec", "Recipe", "load_recipe", "parse_recipe"]
