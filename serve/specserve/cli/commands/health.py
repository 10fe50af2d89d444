"""`specserve health`."""

import json
import time
from typing import Any

import click

from ...runtime.api.access import HTTP_HEADER
from ...runtime.api.errors import SpecserveError, Unavailable
from ..terminal import show
from .options import client_arguments, connection_options, json_option, print_json


@click.command()
@connection_options(timeout=30.0)
@json_option
def health(as_json: bool, **arguments: Any) -> None:
    """Check that a server can generate a token.

    Exits with status 0 if it can and 1 if it cannot, which suits a liveness probe. On the machine of a server that
    has TLS and was given --http-port, --url may be that port, as in http://127.0.0.1:8000.
    """
    from ...client import Client
    from ...launch.signals import exiting_on_signals

    keywords, started, problem = client_arguments(arguments), time.perf_counter(), None
    try:
        if keywords["url"].startswith("http://"):
            _over_http(**keywords)
        else:
            for url in keywords["url"].split(","):
                with Client(**keywords | {"url": url}) as client, exiting_on_signals():
                    client.check_health(client.timeout)
    except SpecserveError as error:
        problem = str(error)
    seconds = time.perf_counter() - started
    if as_json:
        print_json(
            {"format": "specserve-health", "version": 1, "ok": not problem, "seconds": seconds, "error": problem}
        )
    elif not problem:
        show(f"Healthy: a token in {seconds:.2f} s.")
    if problem:
        raise SpecserveError(problem)


def _over_http(url: str, model: str | None, timeout: float, secret: str | None, **_: object) -> None:
    import http.client
    from urllib.parse import quote, urlsplit

    from ...runtime.api.wire import HEALTH_CHECK_ID

    def call(method: str, route: str, body: object = None) -> Any:
        connection.request(method, f"/v2/{route}", body and json.dumps(body), {HTTP_HEADER: secret} if secret else {})  # type: ignore[arg-type]
        answer = json.load(connection.getresponse())
        if "error" in answer:
            raise SpecserveError(f"{url} answered: {answer['error']}")
        return answer

    try:
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)
        names = [model] if model else [entry["name"] for entry in call("POST", "repository/index", {"ready": True})]
        public = [n for n in names if any(i["name"] == "messages" for i in call("GET", f"models/{quote(n)}")["inputs"])]
        if not public:
            raise Unavailable(f"{url} has no specserve model ready.")
        for name in public:
            probe = {"id": HEALTH_CHECK_ID, "text_input": "Hello", "max_tokens": 1, "timeout_seconds": timeout}
            call("POST", f"models/{quote(name)}/generate", probe)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(
            f"No answer from {url} ({error}). Check that it is Triton's HTTP port, which a server with a secret "
            "or mutual TLS opens only if it is given --http-port."
        ) from error
