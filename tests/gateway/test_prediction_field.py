"""OpenAI's `prediction`, with no server."""

from dataclasses import replace

import pytest

from gateway.canned import CHAT, canned, finished
from specserve.runtime.api.results import Chunk, Speculation, Usage


@pytest.fixture(scope="module")
def web():
    usage = Usage(5, 30, accepted_prediction_tokens=11, rejected_prediction_tokens=2)
    with canned([replace(finished(Chunk("Hello"))[0], usage=usage, speculation=Speculation(4, 40, 25))]) as web:
        yield web


def counts(web, **fields):
    details = web.api.chat.completions.create(model="tiny", messages=CHAT, **fields).usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_usage_counts_the_predictions_tokens_if_there_is_one_and_else_all_drafts(web):
    prediction = {"type": "content", "content": "Hello"}
    assert counts(web, prediction=prediction) == (11, 2)
    assert counts(web, prediction=prediction, n=3) == (33, 6)
    assert counts(web) == counts(web, prediction=None) == (25, 15)


@pytest.mark.parametrize(
    ("content", "option"),
    [("a b", "a b"), ([{"type": "text", "text": "a"}, {"type": "text", "text": " b"}], "a b"), ("", None), ([], None)],
)
@pytest.mark.parametrize(
    ("route", "body"), [("chat/completions", {"messages": CHAT}), ("completions", {"prompt": "a"})]
)
def test_its_parts_are_joined_and_an_empty_one_is_not_sent(web, content, option, route, body):
    assert web.post(f"/v1/{route}", json=body | {"prediction": {"type": "content", "content": content}}).is_success
    assert web.calls[-1][1].get("prediction") == option


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("text", "prediction"),
        ({"content": "a"}, "prediction.type"),
        ({"type": "diff", "content": "a"}, "prediction.type"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "content", "content": 1}, "prediction.content"),
        ({"type": "content", "content": ["a"]}, "prediction.content[0]"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "prediction.content[0].type"),
        ({"type": "content", "content": [{"type": "text"}]}, "prediction.content[0].text"),
        ({"type": "content", "content": "a", "text": "b"}, "prediction.text"),
        ({"type": "content", "content": "a" * (2**18 + 1)}, "prediction"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_one_is_refused_by_name(web, prediction, param):
    response = web.post("/v1/chat/completions", json={"messages": CHAT, "prediction": prediction})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
