"""Assertions that several of these files make."""

import json
from dataclasses import asdict

from compatibility.deployment import GREEDY
from compatibility.pins import shapes
from compatibility.release import recorded


def whole(text):
    """Less a last character that the limit cut short, which the releases dropped and the tokenizer marks."""
    return text.rstrip("\ufffd")


def assert_same_answers(client, version, name, **options):
    """The client describes the model, and answers greedily, as the release did."""
    then = recorded("answers", version)[name]
    info = json.loads(json.dumps(asdict(client.describe())))
    assert set(info["options"]) >= set(then["info"].pop("options", ()))
    assert info.items() >= then["info"].items()
    assert_same_greedy_answers(client, version, name, **options)


def assert_same_greedy_answers(client, version, name, **options):
    for answer in recorded("answers", version)[name]["greedy"]:
        reply = client.generate(answer["prompt"], **GREEDY, **options)
        assert (reply.token_ids, whole(reply.text)) == (answer["token_ids"], whole(answer["text"]))


def assert_same_form(name, report, version):
    then = recorded(f"reports/{name}", version)
    assert list(shapes.differences(shapes.shape_of(then), shapes.shape_of(report))) == []
    for key in then.keys() & {"format", "version"}:
        assert report[key] == then[key]
