"""Assertions that several of these files make."""

from dataclasses import asdict

from compatibility.deployment import GREEDY
from compatibility.pins import shapes
from compatibility.release import recorded


def assert_same_answers(client, backend, **options):
    """The client describes the model, and answers greedily, as the release did."""
    then = recorded("answers")[backend]
    assert asdict(client.describe()).items() >= then["info"].items()
    for answer in then["greedy"]:
        reply = client.generate(answer["prompt"], **GREEDY, **options)
        assert (reply.token_ids, reply.text) == (answer["token_ids"], answer["text"])


def assert_same_form(name, report):
    then = recorded(f"reports/{name}")
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(report))) == []
    for key in then.keys() & {"format", "version"}:
        assert report[key] == then[key]
