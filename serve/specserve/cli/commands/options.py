"""Command-line options that several commands share, and opening a client from those that name a server."""

import functools
import json
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...machine.packages import require_extra
from ...runtime.api.access import SECRET_VARIABLE, checked_secret
from ..terminal import output
from ..text_files import read_text

if TYPE_CHECKING:
    from ...client import Client

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)

OPEN_CLIENT = "specserve.client"  # With --recipe, the context's meta holds an in-process client under this key.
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


secret_option = click.option(
    "--secret-file", type=FILE, help=f"A file with the shared secret. By default {SECRET_VARIABLE} holds it."
)


def connection_options(timeout: float = 600.0) -> Decorator:
    return stacked(
        click.option(
            "--url",
            default="127.0.0.1:8001",
            show_default=True,
            envvar="SPECSERVE_URL",
            show_envvar=True,
            help="The server's gRPC address, as HOST:PORT. Separate several replicas with commas.",
        ),
        click.option("--model", help="Which of the server's models to use, if it has several."),
        click.option(
            "--timeout",
            default=timeout,
            type=Number(0, min_open=True),
            show_default=True,
            help="Seconds allowed for a request.",
        ),
        secret_option,
        click.option("--tls", is_flag=True, help="Connect with TLS. The four options below imply it."),
        click.option("--tls-ca", type=FILE, help="The CA certificate that signed the server's certificate."),
        click.option("--tls-client-cert", type=FILE, help="This client's certificate, for mutual TLS."),
        click.option("--tls-client-key", type=FILE, help="The private key of --tls-client-cert."),
        click.option(
            "--tls-server-name", help="The name in the server's certificate, if it differs from the host in --url."
        ),
    )


def client_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the values of `connection_options` out of a command's arguments, as a client's keywords."""
    from ...client import Tls

    details = [arguments.pop(f"tls_{name}") for name in ("ca", "client_cert", "client_key", "server_name")]
    return {
        **{name: arguments.pop(name) for name in ("url", "model", "timeout")},
        "secret": read_secret(arguments.pop("secret_file"), os.environ.get(SECRET_VARIABLE) or None),
        "tls": Tls(*details) if arguments.pop("tls") or any(details) else False,
    }


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a server, and pass the command an open `client` in their place."""

    @connection_options()
    @functools.wraps(command)
    def connected(**arguments: Any) -> None:
        from ...client import Client
        from ...launch.signals import exiting_on_signals

        keywords = client_arguments(arguments)
        # A process that is killed resets its streams. Closing first also ends the threads that are waiting for them.
        with ExitStack() as stack, exiting_on_signals(before_exit=stack.close):
            client = click.get_current_context().meta.get(OPEN_CLIENT) or stack.enter_context(Client(**keywords))
            if "baseline" in arguments:
                url = keywords["url"] = arguments["baseline"]
                keywords["model"] = None
                arguments["baseline"] = url and stack.enter_context(Client(**keywords))
            command(client=client, **arguments)

    return connected


adapter_option = click.option("--adapter", help="Send every request to this one of the recipe's `adapters`.")
baseline_option = click.option(
    "--baseline-url",
    "baseline",
    help="A second server that runs the target without speculation, to compare with. llmapi and vllm need one.",
)


def require_plain_side(client: "Client", baseline: "Client | None") -> None:
    info = (baseline or client).describe()
    if info.plans_rounds is False and info.max_draft_tokens:
        raise click.UsageError(
            f"{(baseline or client).url} runs the {info.backend} backend, "
            "which cannot turn speculation off for one request. "
            "Serve the same recipe without `draft` and with `prompt_lookup: false`, and pass that as --baseline-url."
        )


def read_secret(file: Path | None, variable: str | None) -> str | None:
    """Read the secret from the file if there is one, or else from the variable's value. It must not be empty."""
    if file:
        return checked_secret(read_text(file.expanduser()), f"The secret in {file}")
    return None if variable is None else checked_secret(variable, "The secret in the environment")
