"""The fast runner inside a real Triton server. Its kernels run in OpenAI Triton's interpreter."""

import asyncio
import json
import os

import pytest

from specserve import AsyncClient, Client
from support.checkpoints import write_checkpoint
from support.commands import build_repository, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="A GPU need not be exact."),
]


async def exact_to_an_async_client(url):
    async with AsyncClient(url) as client:
        return (await client.describe()).exact


def test_a_server_reports_what_its_checks_found_and_why_a_model_fell_back(tmp_path):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1, torch_dtype="float16")
    repository = build_repository(
        tmp_path, model, model, backend="torch", limits={"max_seq_len": 4, "max_batch_size": 1}
    )
    # A build would refuse this draft, so it stands for one whose runner fails only on the machine that serves.
    manifest = json.loads((repository / "manifest.json").read_text())
    manifest["draft"]["quantization"], manifest["draft"]["settings"]["dtype"] = "int8", "float32"
    (repository / "manifest.json").write_text(json.dumps(manifest))
    with serving(repository) as server, Client(server.url) as client:
        assert client.describe().exact is asyncio.run(exact_to_an_async_client(server.url)) is True
        plain, drafted = (client.generate("H", max_tokens=3, end_id=-1, draft_tokens=length) for length in (0, 1))
        assert (drafted.token_ids, drafted.speculation.accepted) == (plain.token_ids, 1)
        assert server.stderr.count("The fast runner cannot serve model, because its dtype is float32") == 1
