"""The root of the `specserve` command: finds subcommands by name, and turns errors into messages."""

import importlib
import os
import sys
import traceback
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.shell_completion import get_completion_class

from .. import __version__
from ..runtime.api.errors import SpecserveError
from .terminal import output, prepare_streams, show, visible

# The module of each command. A module imports its heavy dependencies inside the command, so that --help stays quick.
_COMMANDS = {
    "init": "specbuild.commands.init",
    "schema": "specbuild.commands.init",
    "doctor": "specserve.cli.commands.doctor",
    "check": "specbuild.commands.check",
    "tune": "specbuild.commands.tune",
    "build": "specbuild.commands.build",
    "convert": "specbuild.commands.build",
    "engines": "specbuild.commands.build",
    "repo": "specbuild.commands.build",
    "push": "specbuild.commands.store",
    "pull": "specbuild.commands.store",
    "cache": "specbuild.commands.store",
    "serve": "specbuild.commands.serve",
    "gateway": "specserve.cli.commands.gateway",
    "deploy": "specbuild.commands.deploy",
    "generate": "specbuild.commands.local",
    "chat": "specbuild.commands.local",
    "health": "specserve.cli.commands.health",
    "verify": "specserve.cli.commands.verify",
    "bench": "specserve.cli.commands.bench",
    "completion": __name__,
}
# Click suggests the nearest spelling of an option, which does not help someone who types a flag of `vllm serve`.
_VLLM_FLAGS = {
    "--model": "--target, or `target.model` in the recipe",
    "--revision": "`target.revision` in the recipe",
    "--dtype": "`target.dtype` in the recipe",
    "--quantization": "`target.quantization` in the recipe",
    "--trust-remote-code": "`target.trust_remote_code` in the recipe",
    "--speculative-config": "`draft.model` and `speculation.max_draft_tokens` in the recipe",
    "--tensor-parallel-size": "`target.tensor_parallel` in the recipe",
    "--pipeline-parallel-size": "`target.pipeline_parallel` in the recipe",
    "--nnodes": "`target.nodes` in the recipe",
    "--master-addr": "`specserve serve --leader`",
    "--lora-modules": "`adapters` in the recipe",
    "--max-model-len": "`limits.max_seq_len` in the recipe",
    "--max-num-seqs": "`limits.max_batch_size` in the recipe",
    "--gpu-memory-utilization": "`gpu_memory_gib` in the recipe",
    "--served-model-name": "`name` in the recipe",
    "--chat-template": "`chat.template` in the recipe",
    "--default-chat-template-kwargs": "`chat.template_kwargs` in the recipe",
    "--enable-auto-tool-choice": "`chat.tool_format` in the recipe",
    "--tool-call-parser": "`chat.tool_format` in the recipe",
    "--reasoning-parser": "`chat.reasoning_format` in the recipe",
    "--port": "`specserve serve --openai-port`",
    "--api-key": "`specserve serve --api-key-file`, or the variable SPECSERVE_API_KEY",
}
_DEBUG = "specserve.debug"


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.meta[_DEBUG] = value or context.meta.get(_DEBUG, False)


def _debug_option() -> click.Option:
    return click.Option(
        ["--debug"], is_flag=True, expose_value=False, callback=_remember_debug, help="Show the traceback of an error."
    )


class _LazyCommands(UserDict[str, Any]):
    """Maps each command's name to the command, and imports its module only when it is asked for."""

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = getattr(importlib.import_module(self.data[name]), name)
        if not any(option.name == "debug" for option in command.params):
            command.params.append(_debug_option())
        return command


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Click would sort them.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [word for word in args if word != "--debug"]
        if words[:1] == ["help"]:
            args = [*(word for word in words if word != "help"), "--help"]
        elif words[:1] == ["version"]:
            args = ["--version"]
        with _explaining(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        prepare_streams()
        with _explaining(ctx):
            return super().invoke(ctx)


@contextmanager
def _explaining(context: click.Context) -> Iterator[None]:
    """Turn any error into one that Click prints, with its control characters escaped."""
    try:
        yield
    except (click.Abort, click.exceptions.Exit, click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        message = visible(_usage_message(error))
        if message == error.format_message():
            raise
        raise click.UsageError(message, error.ctx) from error
    except Exception as error:
        if context.meta.get(_DEBUG) and not isinstance(error, click.ClickException):
            sys.excepthook = lambda *raised: show("".join(traceback.format_exception(*raised)), err=True, nl=False)
            raise
        failure = click.ClickException(visible(_message(error)))
        failure.exit_code = getattr(error, "exit_status", 1)  # type: ignore[misc]
        raise failure from error


def _usage_message(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption) and (ours := _VLLM_FLAGS.get(error.option_name.replace("_", "-"))):
        return f"No such option {error.option_name!r}. It is a flag of vLLM, and its equivalent here is {ours}."
    message = error.format_message()
    if (
        message.startswith("Got unexpected extra argument")
        and error.ctx
        and error.ctx.info_name in ("generate", "chat")
    ):
        return f"{message}. Name a model with --target or a recipe with --recipe, and put a prompt in quotes."
    return message


def _message(error: Exception) -> str:
    if isinstance(error, (SpecserveError, click.ClickException)):
        return str(error)
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"{os.fsdecode(error.filename)}: {error.strerror}."
    if _came_from_importing("tritonclient", error):
        from ..machine.checks import protobuf_fault

        if (fault := protobuf_fault()) and fault.fatal:
            return str(fault)
    return f"{type(error).__name__}: {error}\nRun again with --debug to see where this came from."


def _came_from_importing(package: str, error: Exception) -> bool:
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").partition(".")[0] == package
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


@click.group(
    cls=_Root,
    commands=_LazyCommands(_COMMANDS),
    params=[_debug_option()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="specserve")
def main() -> None:
    """Serve a language model faster with speculative decoding, with the same answers.

    A recipe is a short YAML file that names the models. `build` turns it into a Triton model repository, and `serve`
    runs that.

    \b
      specserve init --target ORG/LARGE-MODEL --draft ORG/SMALL-MODEL
      specserve build recipe.yaml --out repo
      specserve serve repo
      specserve generate "Why is the sky blue?"
    """


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's script for tab completion.

    \b
      eval "$(specserve completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind
    output(kind(main, {}, "specserve", "_SPECSERVE_COMPLETE").source())
