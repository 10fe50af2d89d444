"""Records where a draft agrees with its target's greedy output, on specserve's own prompts.

python tests/benchmarks/record_traces.py CPU_REPOSITORY > tests/support/traces.json
"""

import json
import sys
from pathlib import Path

from specserve import Client
from specserve.bench.prompts import read_prompts
from specserve.launch.endpoints import Endpoints
from specserve.launch.server import Server
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from specserve.runtime.text.tokenizer import Tokenizer

with Server(Path(sys.argv[1]), Endpoints(grpc_port=0, http_port=0, metrics_port=0)) as server:
    server.wait_until_ready()
    manifest, traces = server.manifest, []
    tokenizer = Tokenizer(server.root / manifest.tokenizer)
    draft = CpuRunner(server.root / manifest.draft.path, 2048, 1)
    with Client(server.endpoints.url("grpc")) as client:
        for prompt in read_prompts():
            answer = client.generate(prompt.messages, max_tokens=96).token_ids
            tokens = tokenizer.encode(prompt.messages, 1024) + answer[:-1]
            guesses = draft.forward([Segment(0, 0, tokens, len(answer))])[0].argmax(axis=1)
            traces.append("".join(str(int(guess == token)) for guess, token in zip(guesses, answer, strict=True)))
print(json.dumps({"target": manifest.target.model, "draft": manifest.draft.model, "traces": traces}, indent=2))
