"""Runs asyncio jobs together, so that none outlives the call."""

import asyncio
from collections.abc import Awaitable


async def run_together(*jobs: Awaitable[None], until: str = asyncio.FIRST_EXCEPTION) -> None:
    """Cancel the jobs that are left once `until` holds, and raise the error of one that failed."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
