"""`specserve completion`."""

import click
from click.shell_completion import get_completion_class

from ..terminal import output


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's script for tab completion.

    \b
      eval "$(specserve completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind
    output(kind(context.find_root().command, {}, "specserve", "_SPECSERVE_COMPLETE").source())
