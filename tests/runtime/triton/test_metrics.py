"""From a request's rounds to its series. tests/server has them on a real Triton."""

from collections import Counter
from types import SimpleNamespace

from specserve.runtime.api.results import Chunk, DraftNode, Round
from specserve.runtime.triton.metrics import Metrics, Tally


def series(rounds, *by):
    values = Counter()

    class Family:
        COUNTER = GAUGE = HISTOGRAM = None

        def __init__(self, name, **_):
            self.name = name.removeprefix("specserve_")

        def Metric(self, labels, **_):
            key = self.name, *map(labels.get, by), labels.get("position") or labels.get("length")
            return SimpleNamespace(increment=lambda n: values.update({key: n}), set=float, observe=float)

    tally = Tally()
    for checked in rounds:
        tally.add(Chunk("", [0] * (checked.accepted + 1), round=checked))
    Metrics(SimpleNamespace(MetricFamily=Family), "model", "0").record(tally, "length")
    return values


def test_a_trees_nodes_count_at_their_own_positions_and_sources():
    nodes = [(-1, "lookup", True), (0, "lookup", False), (-1, "model", False), (0, "model", True)]
    values = series([Round("model", 4, 2, tree=tuple(DraftNode(*node) for node in nodes))], "source")
    assert {key[1:] for key in values if key[0] == "accepted_tokens_total"} == {("lookup", "1"), ("model", "2")}
    assert [values["draft_tokens_total", source, at] for source in ("lookup", "model") for at in "123"] == [1, 1, 0] * 2


def test_rounds_of_4_4_1_4_and_0_2_are_5_of_10():
    values = series([Round("model", drafted, accepted) for accepted, drafted in ((4, 4), (1, 4), (0, 2))])
    assert [values["draft_tokens_total", position] for position in "1234"] == [3, 3, 2, 2]
    assert [values["accepted_tokens_total", position] for position in "1234"] == [2, 1, 1, 1]
    assert (values["rounds_total", "4"], values["rounds_total", "2"], values["completion_tokens_total", None]) == (
        2,
        1,
        8,
    )
