"""`specserve bench` against a real server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specserve import Client
from specserve.bench.measure import WARM_UP, specserve_contender
from support.commands import build_repository, cli, serving
from support.machines import machine_for


@pytest.fixture(scope="module")
def bench(tiny_repository):
    with serving(tiny_repository) as server:
        yield lambda *options, status=0: cli(
            "bench", "--url", server.url, "--limit", 4, "--max-tokens", 12, *options, status=status
        )


class OpenAIServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "other"}]}))

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        deltas = [{"delta": {"role": "assistant", "content": ""}}, *[{"delta": {"content": "two words"}}] * 3]
        events = [{"choices": [choice]} for choice in [*deltas, {"delta": {}, "finish_reason": "length"}]]
        events.append({"choices": [], "usage": {"completion_tokens": 6}})
        self.answer("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    def answer(self, text):
        self.send_response(200 if self.headers["Authorization"] == "Bearer key" else 401)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def test_by_default_it_runs_with_and_without_speculation_at_three_loads(bench, tmp_path):
    report = json.loads(bench("--json", "--draft-tokens", 3, "--plot", tmp_path / "plot.png").stdout)
    assert (report["format"], report["version"], report["settings"]["cold_prompts"]) == ("specserve-bench", 1, True)
    assert [level["concurrency"] for level in report["levels"]] == [1, 4, 16]
    for level in report["levels"]:
        speculative, plain = level["runs"]["speculative"], level["runs"]["plain"]
        assert speculative["tokens"] == plain["tokens"] > 0
        assert speculative["requests"] == max(4, level["concurrency"])
        assert [row["position"] for row in level["acceptance_by_position"]] == [1, 2, 3]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_gate_and_the_table(bench, tmp_path):
    (tmp_path / "mine.csv").write_text("category,prompt\n[bold]$x^$,Hello\n")
    options = ["--prompts", tmp_path / "mine.csv", "--concurrency", "1,2", "--plot", tmp_path / "plot.svg"]
    assert "[bold]$x^$" in bench(*options, "--min-speedup", 0).stdout
    failed = bench(*options, "--min-speedup", "0,1000", status=1)
    assert "At concurrency 2 the speed-up is" in failed.stderr
    assert "speculative" in failed.stdout
    assert "one for each concurrency" in bench("--min-speedup", "1,2", status=2).stderr


def test_another_server_is_measured_on_the_same_prompts(bench):
    with ThreadingHTTPServer(("127.0.0.1", 0), OpenAIServer) as other:
        other.bodies = []
        threading.Thread(target=other.serve_forever, daemon=True).start()
        options = ["--against", f"http://127.0.0.1:{other.server_port}/v1", "--concurrency", 1, "--json"]
        report = json.loads(bench(*options, "--against-key", "key").stdout)
        assert "answered 401" in bench(*options, status=1).stderr
        other.shutdown()
    assert report["levels"][0]["runs"]["against"]["tokens"] == 4 * 6
    assert other.bodies[-1].items() >= {"model": "other", "max_tokens": 12, "temperature": 0, "stream": True}.items()


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_bad_file_of_prompts_is_reported_before_the_server_is_asked(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Client, "describe", lambda _: pytest.fail("The server was asked."))
    (tmp_path / "mine.txt").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "holds no prompts" in cli(command, "--url", url, "--prompts", tmp_path / "mine.txt", status=2).stderr


def test_a_backend_that_cannot_turn_reuse_off_still_prefills_every_prompt(tmp_path, tiny_target):
    class Watched(Client):
        def stream(self, *arguments, **options):
            chunks = list(super().stream(*arguments, **options))
            cached.append(chunks[-1].usage.cached_tokens)
            return chunks

    cached = []
    with (
        machine_for("llmapi", tmp_path),
        serving(build_repository(tmp_path, tiny_target, backend="llmapi")) as server,
        Watched(server.url) as client,
    ):
        for cold in (False, False, True, True):
            specserve_contender(client, cold=cold, max_tokens=1)(WARM_UP)
    assert [count > 0 for count in cached] == [False, True, False, False]
