"""Measuring a request before it is read, and reading large ones in turn."""

import asyncio
import json
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.api.limits import JsonLimit, count_marks
from specserve.runtime.api.tasks import offload

TEXT = st.text('[]{},:"\\ué', max_size=6)
DATA = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)
PLENTY = {"values": 10**6, "strings": 10**6, "containers": 10**6}


def every_value(data):
    yield data
    for item in [*data, *data.values()] if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from every_value(item)


@given(DATA, st.booleans())
def test_each_count_is_exact_whatever_the_strings_hold(data, ascii_only):
    text, values = json.dumps(data, ensure_ascii=ascii_only).encode(), list(every_value(data))
    counts = {
        "values": len(values) + sum(value in ([], {}) for value in values),
        "strings": sum(isinstance(value, str) for value in values),
        "containers": sum(isinstance(value, (list, dict)) for value in values),
    }
    assert JsonLimit(**counts).excess(text) is None
    for name in filter(counts.get, counts):
        assert JsonLimit(**PLENTY | {name: counts[name] - 1}).excess(text).startswith(f"more than {counts[name] - 1} ")


@pytest.mark.parametrize("size", [0, 1, 2**18 - 1, 2**18, 2**18 + 1, 2**20 + 3])
def test_marks_are_counted_once_each_in_data_of_any_length(size):
    data = random.Random(size).randbytes(size)
    assert count_marks(data, b",:[{") == sum(map(data.count, b",:[{"))
    assert count_marks(b"," * size, b",:") == size


def test_large_work_takes_turns_on_one_thread_and_small_work_does_not_wait():
    order, began, release = [], threading.Event(), threading.Event()

    def job(name, is_large=True):
        return asyncio.ensure_future(offload(lambda: order.append(name), is_large))

    async def run():
        first = asyncio.ensure_future(offload(lambda: began.set() or release.wait(60), is_large=True))
        await asyncio.to_thread(began.wait)
        waiting = [job(name) for name in "abcd"]
        await job("small", is_large=False)
        waiting[2].cancel()
        await asyncio.wait([waiting.pop(2)])
        assert order == ["small"]
        release.set()
        await asyncio.gather(first, *waiting)
        with pytest.raises(ZeroDivisionError):
            await offload(lambda: 1 / 0, is_large=True)

    asyncio.run(run())
    assert order == ["small", "a", "b", "d"]
