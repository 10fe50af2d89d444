"""`generate` and `chat`, with `--recipe` added: the models then run in this process."""

import copy
from pathlib import Path
from typing import Any

import click

from specserve.commands import chat as chat_module
from specserve.commands import generate as generate_module
from specserve.commands.connection import OPEN_CLIENT


def _with_recipe(command: click.Command) -> click.Command:
    def run(recipe: Path | None, **arguments: Any) -> None:
        context = click.get_current_context()
        if recipe:
            from ..local import LocalClient

            if context.get_parameter_source("url") == click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError("--recipe runs the models here, and --url names a server. Drop one.")
            context.meta[OPEN_CLIENT] = context.with_resource(LocalClient(recipe, timeout=arguments["timeout"]))
        assert command.callback
        command.callback(**arguments)

    option = click.Option(
        ["--recipe"],
        type=click.Path(path_type=Path),
        help="Use no server: run this recipe or repository in this process.",
    )
    extended = copy.copy(command)
    extended.params, extended.callback = [option, *command.params], run
    return extended


generate = _with_recipe(generate_module.generate)
chat = _with_recipe(chat_module.chat)
