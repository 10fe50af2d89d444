"""Arguments and options of the commands that take a recipe."""

from pathlib import Path

import click

RECIPE = click.Path(dir_okay=False, path_type=Path)

gpu_option = click.option("--gpu", help="Plan for this GPU instead of the recipe's, such as H100.")
backend_option = click.option("--backend", help="Use this backend instead of the recipe's.")
