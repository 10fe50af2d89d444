"""From a request's rounds to its series. tests/server has them on a real Triton."""

from collections import Counter
from types import SimpleNamespace

from specserve.runtime.api.results import Chunk, Round
from specserve.runtime.triton.metrics import Metrics, Tally


def test_rounds_of_4_4_1_4_and_0_2_are_5_of_10():
    values = Counter()

    class Family:
        COUNTER = GAUGE = HISTOGRAM = None

        def __init__(self, name, **_):
            self.name = name.removeprefix("specserve_")

        def Metric(self, labels, **_):
            key = self.name, labels.get("position") or labels.get("length")
            return SimpleNamespace(increment=lambda n: values.update({key: n}), set=float, observe=float)

    tally = Tally()
    for accepted, drafted in ((4, 4), (1, 4), (0, 2)):
        tally.add(Chunk("", [0] * (accepted + 1), round=Round("model", drafted, accepted)))
    Metrics(SimpleNamespace(MetricFamily=Family), "model", "0").record(tally, "length")
    assert [values["draft_tokens_total", position] for position in "1234"] == [3, 3, 2, 2]
    assert [values["accepted_tokens_total", position] for position in "1234"] == [2, 1, 1, 1]
    assert (values["rounds_total", "4"], values["rounds_total", "2"], values["completion_tokens_total", None]) == (
        2,
        1,
        8,
    )
