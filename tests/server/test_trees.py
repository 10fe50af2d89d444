"""Trees through a real server, on the real kernels."""

import json
import shutil

from specserve import Client
from support.commands import serving

# The tiny draft is as slow as its target, so this server is told that it is cheap and that rows are free.
FIXED_COSTS = """
_load = _local_source

def _local_source(*arguments):
    source = _load(*arguments)
    for queue, seconds in zip(source._scheduler._queues, (0.01, 1)):
        queue.cost.seconds = lambda rows, seconds=seconds: __import__("numpy").full(len(rows), seconds)
    return source
"""


def test_trees_reach_the_client_and_change_no_answer(tmp_path, tiny_repository):
    repository = shutil.copytree(tiny_repository, tmp_path / "repo")
    with (repository / "tiny/1/_specserve_runtime/backends/loading.py").open("a") as file:
        file.write(FIXED_COSTS)
    manifest = repository / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": {}}))
    with serving(repository) as server, Client(server.url) as client:
        for temperature in (0, 0.8):
            options = {"max_tokens": 80, "end_id": -1, "temperature": temperature, "seed": 3}
            chunks = list(client.stream("Once upon a time", **options))
            plain = client.generate("Once upon a time", draft_tokens=0, **options)
            assert [token for chunk in chunks for token in chunk.token_ids] == plain.token_ids
            rounds = [chunk.round for chunk in chunks if chunk.round and chunk.round.tree]
            assert any(checked.drafted > max(checked.positions) for checked in rounds)
            for checked in rounds:
                path = [node for node in checked.nodes if node.accepted]
                assert (len(checked.nodes), len(path)) == (checked.drafted, checked.accepted)
                assert [0, *(node.text_end for node in path)][-1] == checked.accepted_characters
