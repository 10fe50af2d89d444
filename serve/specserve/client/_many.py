"""Many prompts at once, over any client's `generate`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from ..runtime.api.errors import InvalidRequest, SpecserveError, brief
from ..runtime.api.results import Reply
from ._protocol import Prompt


def in_threads(
    generate: Callable[[Prompt], Reply], prompts: Iterable[Prompt], concurrency: int, keep_errors: bool
) -> list[Any]:
    def answer(prompt: Prompt) -> Reply | SpecserveError:
        try:
            return generate(prompt)
        except SpecserveError as error:
            if keep_errors:
                return error
            raise

    listed = _checked(prompts, concurrency)
    pool = ThreadPoolExecutor(concurrency)
    try:
        futures = [pool.submit(answer, prompt) for prompt in listed]
        for done in wait(futures, return_when=FIRST_EXCEPTION).done:
            done.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


async def in_tasks(
    generate: Callable[[Prompt], Awaitable[Reply]], prompts: Iterable[Prompt], concurrency: int, keep_errors: bool
) -> list[Any]:
    results: list[Any] = _checked(prompts, concurrency)
    waiting = iter(range(len(results)))

    async def work() -> None:
        for index in waiting:
            try:
                results[index] = await generate(results[index])
            except SpecserveError as error:
                if not keep_errors:
                    raise
                results[index] = error

    workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(results)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return results


def _checked(prompts: Iterable[Prompt], concurrency: int) -> list[Prompt]:
    if isinstance(concurrency, bool) or not isinstance(concurrency, int) or concurrency < 1:
        raise InvalidRequest(
            f"concurrency is {brief(concurrency)}, but must be a whole number from 1.", param="concurrency"
        )
    if isinstance(prompts, (str, Mapping)) or not isinstance(prompts, Iterable):
        raise InvalidRequest(
            f"prompts is {brief(prompts)}, but must be a list of prompts. For one, call generate.", param="prompts"
        )
    return list(prompts)
