"""Every turn of a conversation in a prompt file reaches the model, after its answers to the earlier ones."""

import json

import pytest

from specserve import Client
from support.commands import cli, serving, write_recipe


@pytest.fixture
def options(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"turns": ["One", "Two"]}\n{"turns": ["Three"]}\n')
    return "--prompts", tmp_path / "p.jsonl", "--max-tokens", 6, "--json"


def test_bench_and_verify_send_them(tiny_repository, options, monkeypatch):
    sent, stream = [], Client.stream
    monkeypatch.setattr(
        Client, "stream", lambda self, prompt, **rest: sent.append(prompt) or stream(self, prompt, **rest)
    )
    with serving(tiny_repository) as server, Client(server.url) as client:
        answer = client.generate([{"role": "user", "content": "One"}], max_tokens=6, temperature=0).text
        for command in (("bench", "--concurrency", 1), ("verify", "--samples", 0)):
            sent.clear()
            cli(*command, "--url", server.url, *options)
            assert ["One", answer, "Two"] in [[message["content"] for message in prompt] for prompt in sent]


def test_tune_answers_them(tmp_path, tiny_target, tiny_draft, options):
    recipe = write_recipe(tmp_path, tiny_target, tiny_draft)
    assert json.loads(cli("tune", recipe, "--cost-ratio", 0.01, *options).stdout)["settings"]["prompts"] == 3
