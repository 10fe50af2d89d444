"""A server's Prometheus metrics."""

import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def scrape(server):
    text = OPENER.open(f"http://{server.address('metrics')}/metrics", timeout=30).read().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    return sum(s.value for s in scrape(server) if s.name == f"specserve_{name}" and s.labels.items() >= labels.items())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
