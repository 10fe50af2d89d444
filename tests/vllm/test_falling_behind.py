"""An engine that is faster than its answers can be sent. The real vLLM is far too slow for that on a CPU."""

from specserve import Client
from support.checkpoints import write_checkpoint
from support.commands import serving
from support.vllm import build_for_vllm, idle_environment


def test_rounds_are_merged_into_fewer_chunks_and_none_is_lost(tmp_path):
    model = write_checkpoint(tmp_path / "model", vocab_size=49152)
    repository = build_for_vllm(tmp_path, model, limits={"max_seq_len": 8192})
    with serving(repository, env=idle_environment(0)) as server, Client(server.url) as client:
        chunks = list(client.stream("Hello", max_tokens=6000, end_id=-1))
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        assert (len(tokens), chunks[-1].speculation.rounds, chunks[-1].speculation.accepted) == (6000, 2000, 4000)
        assert len(chunks) < 2000
