"""A server whose every slot holds a prompt that is still being prefilled."""

from concurrent.futures import ThreadPoolExecutor

from specserve import Client
from support.commands import serving, with_edited_runtime
from support.metrics import eventually, metric

PASS = "        tokens, side = [token for segment in segments"
SLOW_PREFILL = "        __import__('time').sleep(0.5 * (len(segments[0].tokens) > 60))\n"


def test_it_is_healthy_because_its_passes_are_ending(tmp_path, tiny_repository):
    repository = with_edited_runtime(tiny_repository, tmp_path, "backends/cpu/runner.py", PASS, SLOW_PREFILL + PASS)
    with ThreadPoolExecutor() as pool, serving(repository, "--no-checksums") as server:
        client = Client(server.url, retries=0)
        callers = [pool.submit(client.generate, letter * 30_000, max_tokens=1) for letter in "abcd"]
        eventually(lambda: metric(server, "running_requests") == 4 and metric(server, "kv_cache_used_tokens"))
        client.check_health(10)
        assert not any(caller.done() for caller in callers)
    client.close()
