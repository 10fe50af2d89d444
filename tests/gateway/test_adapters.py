"""A request's `model` may name an adapter."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from starlette.testclient import TestClient

from gateway.canned import CHAT, INFO, Stub
from specserve.gateway.app import make_app

BODIES = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
}


def replica(*adapters, name="tiny"):
    return Stub(info=replace(INFO, name=name, adapters=adapters))


@contextmanager
def gateway(first, *others):
    with TestClient(make_app(first.client(others=others))) as web:
        yield web


def ask(web, model, **fields):
    return web.post("/v1/completions", json={"model": model, "prompt": "Hi", **fields})


def listed(web):
    return {each["id"]: each.get("parent") for each in web.get("/v1/models").json()["data"]}


@pytest.mark.parametrize("route", BODIES)
def test_model_chooses_the_adapter_and_the_response_repeats_it(route):
    with gateway(stub := replica("sql", "chat")) as web:
        for model, adapter in (("sql", "sql"), ("tiny/chat", "chat"), ("tiny", None)):
            body = BODIES[route] | {"model": model}
            assert web.post(route, json=body).json()["model"] == model
            assert f'"model":"{model}"' in web.post(route, json=body | {"stream": True}).text
            assert [request.options.adapter for request in stub.requests[-2:]] == [adapter] * 2
        assert web.post(route, json=BODIES[route]).json()["model"] == "tiny"


def test_adapters_are_listed_and_an_unknown_name_lists_them():
    with gateway(replica("sql", "chat")) as web:
        assert listed(web) == {"tiny": None, "sql": "tiny", "chat": "tiny"}
        assert web.get("/v1/models/sql").json()["id"] == "sql"
        assert web.post("/tokenize", json={"model": "sql", "prompt": "Hi"}).json()["count"] == 2
        unknown = ask(web, "sqll")
        assert unknown.status_code == 404
        assert "tiny, sql, chat" in unknown.json()["error"]["message"]
        assert ask(web, "tiny", adapter="sql").json()["error"]["param"] == "adapter"


def test_during_a_rollout_only_the_replicas_that_have_an_adapter_get_its_requests():
    with gateway(new := replica("sql"), old := replica()) as web:
        assert listed(web) == {"tiny": None, "sql": "tiny"}
        assert [ask(web, "sql").status_code for _ in range(4)] == [200] * 4
        assert (len(new.requests), len(old.requests)) == (4, 0)
        assert [ask(web, "tiny").status_code for _ in range(4)] == [200] * 4
        assert old.requests


def test_a_name_that_two_models_share_needs_the_models_name():
    with gateway(first := replica("sql", "big"), second := replica("sql", name="big")) as web:
        assert listed(web) == {"big": None, "tiny": None, "big/sql": "big", "tiny/sql": "tiny", "tiny/big": "tiny"}
        assert "big/sql, tiny/sql" in ask(web, "sql").json()["error"]["message"]
        for model in ("big/sql", "big", "tiny/big"):
            assert ask(web, model).status_code == 200
        assert [[request.options.adapter for request in stub.requests] for stub in (first, second)] == [
            ["big"],
            ["sql", None],
        ]
