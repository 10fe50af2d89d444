"""What the OpenAI gateway adds to the first token, beside the gRPC client on the same server.

Run it as `PYTHONPATH=tests python tests/benchmarks/gateway_latency.py`.
"""

import http.client
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from specserve import Client
from support.checkpoints import write_checkpoint
from support.commands import build_repository, serving

CHAT = [{"role": "user", "content": "Hello"}]
PAIRS, WARM_UP = 500, 20


def over_grpc(client):
    started = time.perf_counter()
    return [time.perf_counter() - started for _ in client.stream(CHAT, max_tokens=8, draft_tokens=0)][0]  # noqa: RUF015


def over_http(connection):
    started = time.perf_counter()
    body = {"messages": CHAT, "max_tokens": 8, "temperature": 0, "draft_tokens": 0, "stream": True}
    connection.request("POST", "/v1/chat/completions", json.dumps(body).encode())
    response = connection.getresponse()
    assert json.loads(response.readline().removeprefix(b"data: "))["choices"]
    seconds = time.perf_counter() - started
    response.read()
    return seconds


with tempfile.TemporaryDirectory() as folder:
    repository = build_repository(Path(folder), write_checkpoint(Path(folder, "target")))
    with serving(repository, "--openai-port", 0) as server, Client(server.url) as client:
        connection = http.client.HTTPConnection(server.address("OpenAI"))
        times = 1000 * np.array([(over_grpc(client), over_http(connection)) for _ in range(WARM_UP + PAIRS)])[WARM_UP:]
        connection.close()
for name, values in (("gRPC", times[:, 0]), ("gateway", times[:, 1]), ("added", times[:, 1] - times[:, 0])):
    print(f"{name}: median {np.median(values):.2f} ms, p99 {np.percentile(values, 99):.2f} ms")
