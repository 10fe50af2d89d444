"""Command-line options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a server, and pass the command an open `client` in their place."""

    @click.option("--url", default="127.0.0.1:8001", show_default=True, help="The server's gRPC HOST:PORT.")
    @click.option("--model", help="The model's name, if the server holds several.")
    @click.option("--timeout", default=600.0, show_default=True, help="Seconds allowed for a request.")
    @functools.wraps(command)
    def connected(url: str, model: str | None, timeout: float, **arguments: Any) -> None:
        from ..client import Client

        with Client(url, model, timeout=timeout) as client:
            command(client=client, **arguments)

    return connected
