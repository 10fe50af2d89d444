"""The dashboard and the alert rules, on a real Prometheus that scrapes a live server."""

import json
import math
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
import yaml

from specserve import Client, Overloaded
from specserve.runtime.triton.metrics import FAMILIES
from support.commands import build_repository, http, serving
from support.metrics import eventually, metric
from support.programs import program

FOLDER = Path(__file__).parents[2] / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
TARGETS = {f"{panel['title']} {each['refId']}": each for panel in DASHBOARD["panels"] for each in panel["targets"]}
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
SELECTOR = re.compile(r"\b(?:specserve|nv)_\w+(?:\{.*?\})?")


class TensorRtMetrics(BaseHTTPRequestHandler):
    """A stand-in for an engine, with the names in TensorRT-LLM's `custom_metrics_reporter.cc`."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        for kind, blocks in {"max": 400, "free": 300, "used": 100, "tokens_per": 32}.items():
            labels = f'kv_cache_block_type="{kind}",model="engine",version="1"'
            self.wfile.write(f"nv_trt_llm_kv_cache_block_metrics{{{labels}}} {blocks}\n".encode())

    def log_message(self, *_):
        return


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, route, **parameters):
        status, text = http(self.address, f"api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression, model="tiny"):
        return self.get("query", query=filled(expression, model))["result"]

    def values(self, expression):
        return [float(series["value"][1]) for series in self.query(expression)]

    def rules(self):
        return {rule["name"]: rule for group in self.get("rules")["groups"] for rule in group["rules"]}

    def faults(self, expression, shown=""):
        """What a query names that does not exist. `shown` is a legend or a summary, which names its result's labels."""
        grouped = {name for names in re.findall(r"\b(?:by|on) \((.*?)\)", expression) for name in names.split(", ")}
        for selector in SELECTOR.findall(expression):
            found = self.query(selector)
            yield from [] if found else [selector]
            named = grouped | set(re.findall(r'(\w+)(?:=~?|![=~])"', selector))
            yield from {name for series in found for name in named - set(series["metric"])}
        if not any(map(math.isfinite, self.values(expression))):
            yield "no data"
        labels = set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", shown))
        yield from {name for series in self.query(expression) for name in labels - set(series["metric"])}


def filled(expression, model="tiny"):
    """As Grafana fills in its variables."""
    return expression.replace("$model", model).replace("$instance", ".*").replace("$__rate_interval", "5m")


@contextmanager
def tensorrt_metrics():
    with HTTPServer(("127.0.0.1", 0), TensorRtMetrics) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{engine.server_port}"
        engine.shutdown()


@contextmanager
def scraping(folder, replica, engine):
    """A real engine is on its replica's endpoint, so the stand-in is given the same `instance`."""
    jobs = {"replica": {"targets": [replica]}, "engine": {"targets": [engine], "labels": {"instance": replica}}}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(FOLDER / "alerts.yaml")],
        "scrape_configs": [{"job_name": name, "static_configs": [job]} for name, job in jobs.items()],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [program("prometheus"), "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=output
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        return "ready to receive web requests" in log.read_text()

    try:
        eventually(is_ready, 60)
        (port,) = [each.laddr.port for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
        yield Prometheus(f"127.0.0.1:{port}")
    finally:
        process.kill()
        process.wait()


def send_load(client):
    """A request that speculates, and one that is refused because another has the only slot."""
    client.generate("Once upon a time", max_tokens=40, end_id=-1, draft_tokens=3)
    running = client.stream("Hi", max_tokens=30000, end_id=-1, draft_tokens=0)
    next(running)
    with pytest.raises(Overloaded):
        client.generate("Hi")
    running.close()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, tiny_target, tiny_draft):
    folder, limits = tmp_path_factory.mktemp("monitoring"), {"max_seq_len": 32768, "max_batch_size": 1, "max_queue": 0}
    with (
        serving(build_repository(folder, tiny_target, tiny_draft, limits=limits)) as server,
        tensorrt_metrics() as engine,
        scraping(folder, server.address("metrics"), engine) as prometheus,
        Client(server.url, retries=0) as client,
    ):
        for count in (1, 2):  # A rate needs two samples that differ.
            send_load(client)
            eventually(lambda: metric(server, "running_requests") == 0)
            ended = 'specserve_requests_total{outcome="cancelled"}'
            eventually(lambda: prometheus.values(ended) == [count], 60)  # noqa: B023
        eventually(lambda: prometheus.values("sum(up)") == [2])
        yield prometheus


@pytest.mark.full
@pytest.mark.parametrize("name", TARGETS)
def test_a_dashboard_query_has_data_for_its_model_and_none_for_another(prometheus, name):
    target = TARGETS[name]
    assert list(prometheus.faults(target["expr"], target["legendFormat"])) == []
    assert prometheus.query(target["expr"], model="another") == []


@pytest.mark.full
def test_the_dashboards_variables_offer_the_model_and_its_replica(prometheus):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            offered[variable["name"]] = prometheus.get(f"label/{label}/values", **{"match[]": filled(selector)})
    assert offered == {"model": ["tiny"], "instance": [prometheus.query("up")[0]["metric"]["instance"]]}


@pytest.mark.full
def test_the_kv_cache_panels_show_the_share_that_is_used(prometheus):
    assert prometheus.values(TARGETS["KV cache of TensorRT engines A"]["expr"]) == [0.25]
    kept = TARGETS["KV cache kept for reuse A"]["expr"]
    eventually(lambda: [0 < share < 1 for share in prometheus.values(kept)] == [True, True])


def test_the_dashboard_shows_every_metric():
    shown = {name for target in TARGETS.values() for name in re.findall(r"specserve_(\w+)", target["expr"])}
    assert {name.removesuffix("_bucket") for name in shown} == set(FAMILIES)


@pytest.mark.full
@pytest.mark.parametrize("name", RULES)
def test_an_alert_has_data_to_compare_with_its_threshold(prometheus, name):
    measured = re.fullmatch(r"(?s)(.+) [<>] [\d.]+\s*", RULES[name]["expr"])[1]
    assert list(prometheus.faults(measured, RULES[name]["annotations"]["summary"])) == []


@pytest.mark.full
def test_every_rule_is_healthy_and_overload_raises_its_alert(prometheus):
    eventually(lambda: prometheus.rules()["SpecserveOverloaded"]["state"] == "pending")
    eventually(lambda: all(rule["health"] != "unknown" for rule in prometheus.rules().values()))
    rules = prometheus.rules()
    assert {name: rule["health"] for name, rule in rules.items()} == dict.fromkeys(RULES, "ok")
    assert "The queue of tiny is full" in rules["SpecserveOverloaded"]["alerts"][0]["annotations"]["summary"]
    for name in ("SpecserveFailing", "SpecserveDraftFailing", "SpecserveKvCacheFull"):
        assert rules[name]["state"] == "inactive"


@pytest.mark.full
@pytest.mark.parametrize(
    ("expression", "legend", "fault"),
    [
        ("specserve_queue_depth or specserve_queue", "", "specserve_queue"),
        ('specserve_requests_total{outcome="lost"}', "", 'specserve_requests_total{outcome="lost"}'),
        ('specserve_queue_depth{pod=~".*"}', "", "pod"),
        ("sum by (pod) (specserve_queue_depth)", "", "pod"),
        ("sum(specserve_queue_depth)", "{{model}}", "model"),
        ("specserve_queue_depth / specserve_requests_total", "", "no data"),
    ],
)
def test_a_wrong_query_is_found(prometheus, expression, legend, fault):
    assert fault in prometheus.faults(expression, legend)
