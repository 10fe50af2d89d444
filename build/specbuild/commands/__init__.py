"""The subcommands that work on a recipe, a built repository or the build cache."""
