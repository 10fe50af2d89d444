"""`--adapter` reaches every request that a command makes."""

import pytest

from specbuild import LocalClient
from support.commands import cli

FEW = ["--limit", 1, "--max-tokens", 4, "--concurrency", 2]


@pytest.mark.parametrize(
    "arguments", [["generate", "Hi", "--max-tokens", 2], ["bench", *FEW], ["verify", *FEW, "--samples", 0]]
)
def test_every_request_names_the_adapter(tiny_repository, monkeypatch, arguments):
    named = []

    class Recording(LocalClient):
        def __init__(self, **_):
            super().__init__(tiny_repository)

        def _start(self, prompt, options, stream):
            named.append(options.get("adapter"))
            return super()._start(prompt, {**options, "adapter": None}, stream)

    monkeypatch.setattr("specserve.client.Client", Recording)
    cli(*arguments, "--adapter", "sql")
    assert set(named) == {"sql"}


def test_a_backend_without_adapters_refuses_the_option(tiny_repository):
    error = cli("generate", "Hi", "--recipe", tiny_repository, "--adapter", "sql", status=2).stderr
    assert "adapter is 'sql', which the cpu backend cannot honour" in error
