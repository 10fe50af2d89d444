"""`specserve gateway`, and the options that it shares with `serve`."""

import os
import re
import time
from pathlib import Path
from typing import Any

import click

from ...gateway.limits import DEFAULT_LIMITS, MAX_BODY_BYTES, MIN_BODY_BYTES_PER_SECOND, Limits
from ...machine.packages import require_extra
from ...runtime.api.access import ANONYMOUS_ADVICE, ANONYMOUS_VARIABLE
from ...runtime.api.errors import SpecserveError
from ..terminal import output
from .options import FILE, PORT, Decorator, Number, client_arguments, connection_options, read_secret, stacked

_KEY_VARIABLE = "SPECSERVE_API_KEY"
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@\s]+")


def _origins(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Spell the origins as browsers send them, since they are compared as text."""
    origins = tuple(value.lower().removesuffix("/") for value in values)
    for value, origin in zip(values, origins, strict=True):
        if not _ORIGIN.fullmatch(origin):
            raise click.BadParameter(
                f"{value!r} is not an origin. Give a scheme and a host with no path, as in http://localhost:3000, or *."
            )
    return origins


cors_option = click.option(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    metavar="ORIGIN",
    callback=_origins,
    help="Let web pages from this origin call the OpenAI API, or from any with *, which needs a key. May be repeated.",
)
api_key_option = click.option(
    "--api-key-file",
    type=FILE,
    help=f"A file with the OpenAI API's bearer key. By default {_KEY_VARIABLE}, or else the secret.",
)
drain_option = click.option(
    "--drain-timeout",
    default=30.0,
    show_default=True,
    type=Number(0),
    help="Seconds that running requests get after SIGTERM.",
)
anonymous_option = click.option(
    "--allow-anonymous",
    is_flag=True,
    envvar=ANONYMOUS_VARIABLE,
    show_envvar=True,
    help="Listen beyond loopback even with no secret, key or mutual TLS, and so serve everyone.",
)
server_tls_options = stacked(
    click.option("--tls-cert", type=FILE, help="Listen with TLS, with this PEM certificate."),
    click.option("--tls-key", type=FILE, help="Its key."),
    click.option("--tls-client-ca", type=FILE, help="Admit only clients with a certificate from this authority."),
)


def read_api_key(file: Path | None) -> str | None:
    return read_secret(file, os.environ.get(_KEY_VARIABLE))


def refuse_if_open_to_pages(cors_origins: tuple[str, ...], api_key: str | None, allow_anonymous: bool) -> None:
    """Loopback is no protection here, because a page runs on its visitor's machine."""
    if "*" in cors_origins and not (api_key or allow_anonymous):
        raise SpecserveError(
            "With --cors-origin '*' and no key, any web page could use the OpenAI API. "
            f"Name the pages' origins, or set {_KEY_VARIABLE}. {ANONYMOUS_ADVICE}"
        )


def _limit(flag: str, default: float, help: str) -> Decorator:
    return click.option(flag, default=float(default), show_default=True, type=Number(0, min_open=True), help=help)


@click.command()
@connection_options()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8080, type=PORT, show_default=True, help="0 picks a free port.")
@api_key_option
@anonymous_option
@cors_option
@_limit("--max-body-mib", MAX_BODY_BYTES / 2**20, "The largest request.")
@_limit("--body-memory-mib", DEFAULT_LIMITS.body_memory_bytes / 2**20, "The memory for the bodies of all requests.")
@click.option(
    "--max-connections",
    default=DEFAULT_LIMITS.connections,
    show_default=True,
    type=click.IntRange(1),
    help="Beyond this, idle connections are closed, or else new ones wait.",
)
@_limit("--header-timeout", DEFAULT_LIMITS.header_seconds, "Seconds for a TLS handshake and a request's headers.")
@_limit(
    "--body-timeout",
    DEFAULT_LIMITS.body_seconds,
    f"Seconds by which a body may stall, or fall behind {MIN_BODY_BYTES_PER_SECOND // 2**10} KiB a second.",
)
@_limit("--idle-timeout", DEFAULT_LIMITS.idle_seconds, "Seconds that a connection stays open between requests.")
@_limit("--send-timeout", DEFAULT_LIMITS.send_seconds, "Seconds for which a caller may stop reading its answer.")
@server_tls_options
@drain_option
def gateway(
    host: str,
    port: int,
    api_key_file: Path | None,
    allow_anonymous: bool,
    cors_origins: tuple[str, ...],
    max_body_mib: float,
    drain_timeout: float,
    **arguments: Any,
) -> None:
    """Serve the OpenAI API in front of one or more servers.

    If they serve different models, each request goes by its `model`. With --model, only that one is served.

    --tls-cert, --tls-key and --tls-client-ca are for its callers. The other TLS options are for the servers behind it.

    \b
      specserve gateway --url first:8001,second:8001
    """
    require_extra("openai", "The gateway")
    from ...client import AsyncClient
    from ...gateway.app import make_app
    from ...gateway.server import GatewayServer
    from ...launch.endpoints import is_loopback, listen, local_url
    from ...launch.security import Security
    from ...launch.signals import caught_signals, is_urgent

    keywords = client_arguments(arguments)
    security = Security(None, arguments["tls_cert"], arguments["tls_key"], arguments["tls_client_ca"])
    security.check()
    api_key = read_api_key(api_key_file) or keywords["secret"]
    refuse_if_open_to_pages(cors_origins, api_key, allow_anonymous)
    if not (api_key or security.client_ca or allow_anonymous or is_loopback(host)):
        raise SpecserveError(
            f"On {host}, anyone who can reach this machine could use the gateway. Set {_KEY_VARIABLE} or pass "
            f"--api-key-file, or use mutual TLS with --tls-client-ca. {ANONYMOUS_ADVICE}"
        )
    limits = Limits(
        body_memory_bytes=int(arguments["body_memory_mib"] * 2**20),
        connections=arguments["max_connections"],
        header_seconds=arguments["header_timeout"],
        body_seconds=arguments["body_timeout"],
        idle_seconds=arguments["idle_timeout"],
        send_seconds=arguments["send_timeout"],
    )
    app = make_app(AsyncClient(**keywords, retries=1), api_key, int(max_body_mib * 2**20), cors_origins, limits)
    with caught_signals() as received, listen(host, port, "") as listener:
        server = GatewayServer(app, listener, security, limits)
        address = local_url(*listener.getsockname()[:2])
        server.start()
        output(f"Ready: OpenAI {address}, in front of {keywords['url']}")
        while not received:
            server.check_alive()
            time.sleep(0.05)
        deadline = time.monotonic() + drain_timeout
        server.stop(give_up=lambda: is_urgent(received) or time.monotonic() >= deadline)
