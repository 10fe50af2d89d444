"""A server of a repository that is built today, as programs written against the release see it."""

import json
import sys

import pytest

from compatibility.checks import assert_same_form
from compatibility.deployment import API_KEY, GREEDY, SECRET, deployed, run_app
from compatibility.pins import shapes
from compatibility.pins.openai import ask
from compatibility.pins.reports import WITH_SERVER, report
from compatibility.pins.triton import describe_metrics, describe_model
from compatibility.release import COMMITS, FIRST, environment_of, recorded
from specserve import Client
from support.commands import gateway, http
from support.metrics import eventually, metric

ANSWER = recorded("answers")["cpu"]["greedy"][0]
ROUTES = recorded("gateway-routes")
TOO_LONG = "x" * 33000


@pytest.fixture(scope="module")
def server(tmp_path_factory, stored):
    with deployed(tmp_path_factory.mktemp("today"), stored / "models") as server:
        yield server


# The first release does not report cached tokens, so it goes last, when the other has left its chat in the cache.
@pytest.fixture(scope="module", params=list(reversed(COMMITS)))
def seen(releases, server, request):
    with Client(server.url, secret=SECRET) as client:  # The recorded server had an earlier chat in its cache too.
        client.generate([{"role": "user", "content": "Another chat"}], **GREEDY)
    seen = run_app(releases[request.param] / "source", server, ANSWER["prompt"])
    assert seen["version"] == request.param
    eventually(lambda: metric(server, "running_requests") == 0)
    return seen


@pytest.fixture(scope="module")
def old_gateway(stored, server):
    variables = environment_of(stored / "source") | {"SPECSERVE_SECRET": SECRET, "SPECSERVE_API_KEY": API_KEY}
    program = (
        "import specserve.cli; "
        f"assert specserve.__version__ == {FIRST!r} and specserve.__file__.startswith({str(stored)!r}); "
        "specserve.cli.main()"
    )
    with gateway("--url", server.url, command=[sys.executable, "-c", program], env=variables) as api:
        yield api.address("OpenAI")


@pytest.mark.parametrize("step", recorded("app"))
def test_the_releases_client_sees_what_it_saw_of_its_own_server(seen, step):
    then, now = recorded("app", seen["version"])[step], seen[step]
    if step.endswith("describe"):  # A server may take more options than it did.
        assert set(now.pop("options", ())) >= set(then.pop("options", ()))
    assert now == then


def test_the_releases_gateway_answers(old_gateway):
    body = {"prompt": ANSWER["prompt"], "max_tokens": GREEDY["max_tokens"], "temperature": 0, "ignore_eos": True}
    status, text = http(old_gateway, "v1/completions", body, {"Authorization": f"Bearer {API_KEY}"})
    assert (status, json.loads(text)["choices"][0]["text"]) == (200, ANSWER["text"])


@pytest.mark.parametrize("whose", ["the release's", "today's"])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": TOO_LONG}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": TOO_LONG}]}),
    ],
)
def test_a_gateway_knows_a_full_context_and_names_the_field(server, old_gateway, whose, route, body):
    answer = ask(server.address("OpenAI") if whose == "today's" else old_gateway, API_KEY, "POST", route, body)
    assert answer["status"] == 400
    assert (answer["error"]["code"], [answer["error"]["param"]]) == ("context_length_exceeded", list(body))


@pytest.mark.parametrize("name", ROUTES)
def test_a_route_answers_in_the_same_form(server, name):
    then, now = ROUTES[name], ask(server.address("OpenAI"), *ROUTES[name]["request"])
    assert now["status"] == then["status"]
    assert now["error"].items() >= then["error"].items()
    assert list(shapes.differences(then["shape"], now["shape"])) == []


def test_every_body_field_is_still_accepted(server):
    refused = []
    for key, values in recorded("gateway-fields").items():
        route, field = key.split()
        *request, body = ROUTES[f"POST {route}"]["request"]
        for value in values:
            if ask(server.address("OpenAI"), *request, body | {field: value})["status"] != 200:
                refused.append((key, value))
    assert refused == []


@pytest.mark.parametrize("version", COMMITS)
def test_tensors_and_parameters_are_kept_and_new_inputs_are_optional(server, version):
    then, now = recorded("tensors", version), describe_model(server, SECRET)
    then.pop("parameter options", None)  # The release's client checks that list.
    assert {key: now.get(key) for key in then} == then
    assert [key for key in now.keys() - then.keys() if key.startswith("input ") and not now[key]["optional"]] == []


def test_metrics_keep_their_types_labels_and_outcomes(server):
    now = describe_metrics(server, SECRET)
    for name, pin in recorded("metrics").items():
        assert (now[name]["type"], now[name]["labels"]) == (pin["type"], pin["labels"]), name
        assert set(now[name]["outcomes"]) >= set(pin["outcomes"])


@pytest.mark.parametrize("name", WITH_SERVER)
def test_a_report_keeps_its_form(server, monkeypatch, name):
    monkeypatch.setenv("SPECSERVE_URL", server.url)
    monkeypatch.setenv("SPECSERVE_SECRET", SECRET)
    now = report(WITH_SERVER[name])
    for version in COMMITS:
        assert_same_form(name, now, version)
