"""The options that name a server, and opening a client from their values."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from ...access import SECRET_VARIABLE, read_secret
from .options import FILE, Decorator, Number, stacked

if TYPE_CHECKING:
    from ...client import Client

OPEN_CLIENT = "specserve.client"  # With --recipe, the context's meta holds an in-process client under this key.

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

        keywords = client_arguments(arguments)
        with ExitStack() as stack:
            client = click.get_current_context().meta.get(OPEN_CLIENT) or stack.enter_context(Client(**keywords))
            if "baseline" in arguments:
                url = keywords["url"] = arguments["baseline"]
                keywords["model"] = None
                arguments["baseline"] = url and stack.enter_context(Client(**keywords))
            command(client=client, **arguments)

    return connected


baseline_option = click.option(
    "--baseline-url",
    "baseline",
    help="A second server that runs the target without speculation, to compare with. The llmapi backend needs one.",
)


def require_plain_side(client: "Client", baseline: "Client | None") -> None:
    info = (baseline or client).describe()
    if info.plans_rounds is False and info.max_draft_tokens:
        raise click.UsageError(
            f"{(baseline or client).url} runs the {info.backend} backend, "
            "which cannot turn speculation off for one request. "
            "Serve the same recipe without `draft` and with `prompt_lookup: false`, and pass that as --baseline-url."
        )
