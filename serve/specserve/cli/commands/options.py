"""Command-line options that several commands share."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ...machine.packages import require_extra
from ..terminal import output

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Number(click.FloatRange):
    """A range that refuses nan and inf."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a finite number.", param, ctx)
        return number


def stacked(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def print_json(data: object) -> None:
    output(json.dumps(data, indent=2))


def _checked_plot_path(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path:
        require_extra("plot", "--plot")
        if path.suffix.lower() not in _PLOT_SUFFIXES or not path.expanduser().parent.is_dir():
            raise click.BadParameter(f"{path} must end in {', '.join(_PLOT_SUFFIXES)}, in a folder that exists.")
    return path and path.expanduser()


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
plot_option = click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_checked_plot_path,
    help="Also draw the report in this PNG, SVG or PDF file.",
)


def prompt_options(limit: int | None = None) -> Decorator:
    return stacked(
        click.option(
            "--prompts",
            type=click.Path(dir_okay=False, path_type=Path),
            help="A file of prompts, as text, CSV or JSON Lines. By default a small built-in set is used.",
        ),
        click.option(
            "--limit",
            type=click.IntRange(1),
            default=limit,
            show_default=True,
            help="Use this many of the prompts, spread evenly through the file.",
        ),
        click.option("--raw", is_flag=True, help="Send the prompts as they are, without the chat template."),
    )
