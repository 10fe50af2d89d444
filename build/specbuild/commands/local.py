"""`generate` and `chat`, with `--recipe` and `--target` added: the models then run in this process."""

import copy
from pathlib import Path
from typing import Any

import click

from specserve.cli.commands import chat as chat_module
from specserve.cli.commands import generate as generate_module
from specserve.cli.commands.options import OPEN_CLIENT

from .options import ModelsPath, model_options, named_models


def _with_models(command: click.Command) -> click.Command:
    @click.command()
    @click.option(
        "--recipe",
        type=ModelsPath(path_type=Path),
        help="Run this recipe or repository in this process, without a server.",
    )
    @model_options
    def run(recipe: Path | None, **arguments: Any) -> None:
        context, models = click.get_current_context(), named_models(arguments)
        if recipe and models:
            raise click.UsageError("--recipe and --target both name the models. Drop one.")
        if source := models.recipe() if models else recipe:
            from ..local import LocalClient

            if context.get_parameter_source("url") == click.core.ParameterSource.COMMANDLINE:
                flag = "--recipe" if recipe else "--target"
                raise click.UsageError(f"{flag} runs the models here, and --url names a server. Drop one.")
            client = LocalClient(source, timeout=arguments["timeout"])
            context.meta[OPEN_CLIENT] = context.with_resource(client)
        elif "/" in (arguments["model"] or ""):
            raise click.UsageError(
                f"--model picks one of a server's models by its name, which has no slash. To run {arguments['model']} "
                "here, give it as --target. To use a server that has one model, leave --model out."
            )
        assert command.callback
        command.callback(**arguments)

    extended = copy.copy(command)
    extended.params, extended.callback = [*run.params, *command.params], run.callback
    return extended


generate = _with_models(generate_module.generate)
chat = _with_models(chat_module.chat)
