"""Trees through a real server, on the real kernels."""

from specserve import Client
from support.commands import serving, with_edited_runtime

# The tiny draft is as slow as its target, so this server is told that it is cheap and that rows are free.
# With measured costs, whether any tree grew would depend on the machine's timing.
LOOP = "    loop = SpeculativeLoop.for_repository("
FIXED_COSTS = """\
    import numpy
    engines["draft"].cost.seconds = lambda rows: numpy.full(len(rows), 0.01)
    engines["target"].cost.seconds = lambda rows: numpy.full(len(rows), 1.0)
    Path({marker!r}).touch()
"""


def test_trees_reach_the_client_and_change_no_answer(tmp_path, tiny_repository):
    marker = tmp_path / "costs-are-fixed"
    edit = FIXED_COSTS.format(marker=str(marker)) + LOOP
    repository = with_edited_runtime(tiny_repository, tmp_path, "backends/loading.py", LOOP, edit)
    with serving(repository, "--no-checksums") as server, Client(server.url) as client:
        assert marker.exists()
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
