"""The key, the request id and CORS, with no server."""

import pytest

from gateway.canned import canned
from specserve import Unavailable
from support.commands import cli

PAGE = "http://localhost:3000"


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/responses/resp_1", "/tokenize", "/detokenize"])
def test_a_route_needs_the_key(route):
    with canned(api_key="key") as web:
        assert web.post(route, json={}).status_code == 401


@pytest.mark.parametrize(("chunks", "status"), [((), 200), ([Unavailable("gone")], 503), ([ZeroDivisionError()], 500)])
@pytest.mark.parametrize("stream", [False, True])
def test_every_response_has_the_request_id_and_the_cors_headers(chunks, status, stream, caplog):
    with canned(chunks, cors_origins=[PAGE]) as web:
        headers = {"X-Request-Id": "mine-1", "Origin": PAGE}
        answer = web.post("/v1/completions", json={"prompt": "Hi", "stream": stream}, headers=headers)
    assert (answer.status_code, answer.headers["x-request-id"]) == (status, "mine-1")
    assert answer.headers["access-control-allow-origin"] == PAGE
    assert ("mine-1: gone" in caplog.text) == (status == 503)


def test_an_id_that_is_missing_or_odd_is_replaced():
    with canned() as web:
        made = {web.get("/", headers={"X-Request-Id": odd}).headers["x-request-id"] for odd in ("", "a b", "a" * 129)}
    assert [name[:4] for name in made] == ["req_"] * 3


@pytest.mark.parametrize(("origins", "allowed"), [([], False), (["http://localhost:1"], False), ([PAGE], True)])
def test_a_preflight_needs_no_key_but_an_allowed_origin(origins, allowed):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    with canned(api_key="key", cors_origins=origins) as web:
        answer = web.options("/v1/responses", headers={"Origin": PAGE, **asked})
    assert (answer.status_code == 200) == ("access-control-allow-origin" in answer.headers) == allowed


def test_the_flag_takes_only_origins_and_only_for_the_openai_api(tmp_path):
    assert "is not an origin" in cli("gateway", "--cors-origin", "localhost:3000", status=2).stderr
    assert "Add --openai-port" in cli("serve", tmp_path, "--cors-origin", PAGE, status=2).stderr
