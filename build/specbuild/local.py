"""The client's methods without a server: the same loop, in this process."""

import asyncio
import concurrent.futures
import os
import queue
import tempfile
import threading
from collections.abc import Generator, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from specserve import Chunk, DeadlineExceeded, ModelInfo, ServerError, SpecserveError
from specserve.client import BlockingClient, Deadline, GenerateOptions, Prompt, check_request
from specserve.launch.integrity import ReplacementGuard, check_files
from specserve.machine.packages import require_extra
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.api.options import Options
from specserve.runtime.backends import backend_named

from .errors import RecipeError
from .recipe import Recipe, load_recipe, parse_recipe


class LocalClient(BlockingClient):
    """Runs a `cpu` or `torch` recipe on any OS, and inside a notebook's event loop. Threads may share it."""

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any] | Recipe, *, timeout: float = 600.0) -> None:
        """`source` is a recipe, as a file or as data, or a built repository."""
        self.timeout = Deadline(timeout).seconds
        with ExitStack() as stack:
            root = _repository(source, stack)
            # Loading reads or opens every file that will be needed, so a later build into the folder changes nothing.
            with ReplacementGuard(root).checked():
                self._load(root, stack)
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, name="specserve", daemon=True)
            self._thread.start()
            self._cleanup = stack.pop_all()
        self.model = self._info.name

    def describe(self) -> ModelInfo:
        return self._info

    def wait_until_ready(self, timeout: float = 60.0) -> None:
        self._check_open()

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._generator.close()
            del self._generator  # This frees the weights.
            self._cleanup.close()

    def _load(self, root: Path, stack: ExitStack) -> None:
        manifest = Manifest.read(root)
        _check_backend(manifest.backend)
        check_files(root, manifest, checksums=False)
        from specserve.launch.snapshot import take_snapshot
        from specserve.runtime.backends.loading import load_generator

        from .migrations.repository import is_older, upgrade_snapshot
        from .store.templates import model_info

        if is_older(manifest):
            snapshot = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specserve-")), "repository")
            take_snapshot(root.absolute(), snapshot)
            upgrade_snapshot(snapshot, manifest)
            root, manifest = snapshot, Manifest.read(snapshot)
        self._generator = load_generator(root, manifest, triton=None)
        self._sampling_defaults = manifest.sampling_defaults
        self._info = replace(model_info(manifest, self._generator.tokenizer.chat), exact=self._generator.exact)

    def _check_open(self) -> None:
        if self._loop.is_closed():
            raise SpecserveError("This client is closed. Make a new one.")

    def _start(self, prompt: Prompt, options: GenerateOptions, stream: bool) -> Generator[Chunk, None, None]:
        self._check_open()
        timeout = options.get("timeout")
        request = check_request(prompt, options, self._sampling_defaults)
        return self._chunks(*request, Deadline(self.timeout if timeout is None else timeout))

    def _run_task(self, task: str, prompt: Prompt, options: GenerateOptions) -> Chunk:
        self._check_open()
        return self._generator.run_task(task, *check_request(prompt, options))

    def _chunks(self, prompt: Any, options: Options, deadline: Deadline) -> Generator[Chunk, None, None]:
        made: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()

        async def generate() -> None:
            async with aclosing(self._generator.generate(prompt, options)) as chunks:
                async for chunk in chunks:
                    made.put(chunk)

        self._check_open()
        work = asyncio.run_coroutine_threadsafe(asyncio.wait_for(generate(), deadline.remaining), self._loop)
        work.add_done_callback(lambda _: made.put(None))
        try:
            while (chunk := made.get()) is not None:
                yield chunk
            work.result()
        except (asyncio.TimeoutError, concurrent.futures.TimeoutError):
            raise DeadlineExceeded(
                f"The answer did not finish within {deadline.seconds:g} s. Raise timeout, or ask for less."
            ) from None
        except concurrent.futures.CancelledError:
            raise SpecserveError("The client was closed before the answer was complete.") from None
        except SpecserveError:
            raise
        except Exception as error:
            raise ServerError(f"The model failed: {error}") from error
        finally:
            work.cancel()


def _repository(source: Any, stack: ExitStack) -> Path:
    if not isinstance(source, (Recipe, Mapping)) and Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    if not isinstance(source, Recipe):
        source = parse_recipe(source) if isinstance(source, Mapping) else load_recipe(Path(source))
    _check_backend(source.backend)
    from .pipeline import Build

    build = Build(source)
    folder = stack.enter_context(build.cache.scratch())  # In the cache, the engines can be hard links.
    with build.cache.writing():
        build.run(folder)
    return folder


def _check_backend(backend: str) -> None:
    if not backend_named(backend).in_process:
        raise RecipeError(f"The {backend} backend runs only in Triton. Use `specserve serve`, or set `backend: torch`.")
    require_extra(backend, f"Running a {backend} recipe")
