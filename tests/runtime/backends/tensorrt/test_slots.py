"""The instances of the public model together run as many requests as the recipe says."""

import asyncio
import tempfile

from specserve import AsyncClient
from specserve.runtime.backends.tensorrt.slots import SharedSlots
from support.commands import build_repository, serving
from support.metrics import eventually, metric


def test_instances_share_the_batch_and_the_rest_is_the_queue_depth(machine, tmp_path, tiny_target):
    limits = {"max_batch_size": 9}  # Its two instances cannot each have half.
    repository = build_repository(tmp_path, tiny_target, backend="tensorrt", limits=limits)
    calls = []

    def state(server):
        calls.extend(machine.calls("target"))
        return len(calls), metric(server, "running_requests"), metric(server, "queue_depth")

    async def overload(server):
        async with AsyncClient(server.url, retries=0) as client:
            answers = [asyncio.create_task(client.generate(f"Hi {number}", draft_tokens=0)) for number in range(12)]
            await asyncio.to_thread(eventually, lambda: state(server) == (9, 9, 3))
            for answer in answers[:3]:
                answer.cancel()
            await asyncio.to_thread(eventually, lambda: state(server)[1:] == (9, 0))
            for answer in answers:
                answer.cancel()
            await asyncio.to_thread(eventually, lambda: state(server)[1:] == (0, 0))

    with serving(repository) as server, machine.fault("target", "hang"):
        machine.calls("target")
        asyncio.run(overload(server))


def test_an_instance_that_shares_no_folder_needs_nowhere_to_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    slots, order = SharedSlots(1, 1), []

    async def use(name):
        with slots.claim() as claim:
            await slots.reserve(claim, 100)
            order.append(name)
            await asyncio.sleep(0)
            order.append(name)

    async def both():
        await asyncio.gather(use("first"), use("second"))

    asyncio.run(both())
    slots.close()
    assert order == ["first", "first", "second", "second"]
