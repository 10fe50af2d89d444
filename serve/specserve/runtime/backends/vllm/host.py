"""Runs in vLLM's own environment, and steps its engine for the process that started it.

They exchange plain data. The parent sends the setup, and gets the KV cache's size in tokens once vLLM has loaded. It
then sends `(id, request)` to add a request, or `(id, None)` to abort one. For each step it gets the share of the KV
cache that is in use, and a list of `Output`s. If vLLM fails, its last message is a string that says why.
"""

import logging
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from . import nodes

# The id, the new tokens, vLLM's finish reason, the tokens drafted and accepted, and whatever else few steps have.
Output = tuple[int, list[int], str | None, int, int, dict[str, Any] | None]
_USUAL_SHARE = 0.92  # what vLLM takes of a GPU by itself
_SHARED_FILES = ("/dev/shm/psm_", "/dev/shm/sem.mp-")  # as Python's multiprocessing names them


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # A worker that held it open would hide this process's death.
    os.setpgid(0, 0)  # The workers join this group, so that one signal ends them all.
    parent = Parent(Connection(descriptor))
    try:
        setup = parent.messages.get()
        arguments = setup["arguments"] | nodes.join(setup["node"], parent.fail)
        from vllm import EngineArgs, LLMEngine

        # After a failed step, this logger would write out callers' grammars and tokens.
        logging.getLogger("vllm.logging_utils.dump_input").addFilter(lambda _: False)
        arguments = _memory_share(setup["memory_gib"]) | arguments
        if arguments.get("node_rank"):
            parent.fail(nodes.follow(EngineArgs(**arguments), lambda: parent.loaded(0)))
        Stepper(LLMEngine.from_engine_args(EngineArgs(**arguments)), setup["adapters"], parent).run()
    except nodes.NodeError as error:
        parent.fail(str(error))
    except Exception as error:
        traceback.print_exc()
        parent.fail(f"{type(error).__name__}: {error}")


def _memory_share(gib: float | None) -> dict[str, float]:
    """vLLM takes its limit as a share of the GPU, whose size the build may not have known."""
    import torch

    if not gib:
        return {}
    # vLLM's own figure for a MIG slice is that of its whole card.
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    share = gib * 2**30 / (gpu.total_memory if gpu else psutil.virtual_memory().total)
    return {"gpu_memory_utilization": share} if share < _USUAL_SHARE else {}


class Parent:
    """vLLM may be loading or stuck when the parent dies, so a thread listens, and ends this process then."""

    def __init__(self, connection: Connection) -> None:
        self.messages: SimpleQueue[Any] = SimpleQueue()
        self._connection, self._sending = connection, threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def loaded(self, cache_tokens: int) -> None:
        """The workers have opened their shared memory by now. Without its names, it goes however they end."""
        for process in (us := psutil.Process(), *us.children(recursive=True)):
            with suppress(psutil.Error):  # It was a compiler, and has ended.
                for region in process.memory_maps():
                    if region.path.startswith(_SHARED_FILES):
                        Path(region.path).unlink(missing_ok=True)
        self.send(cache_tokens)

    def fail(self, reason: str) -> None:
        """vLLM has nothing to save, and its own shutdown hangs if a worker waits for another node."""
        with suppress(OSError):
            self.send(reason)
        os.killpg(0, signal.SIGKILL)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.messages.put(self._connection.recv())
        os.killpg(0, signal.SIGKILL)


@dataclass(slots=True)
class _Running:
    counts: Any  # vLLM's own record of the request's rounds, or None if nothing is drafted
    rounds: int = 0  # how many of them have been reported
    is_new: bool = True


class Stepper:
    """vLLM's own server merges the steps of a slow reader, and reports rounds only for a request that runs to its end.

    So this drives the engine itself, and reads each step's round from the scheduler.
    """

    def __init__(self, engine: Any, adapters: dict[str, str], parent: Parent) -> None:
        from vllm.lora.request import LoRARequest

        self._engine, self._core, self._parent = engine, engine.engine_core.engine_core, parent
        self._running: dict[str, _Running] = {}
        self._adapters = {name: LoRARequest(name, n, path) for n, (name, path) in enumerate(adapters.items(), 1)}
        for adapter in self._adapters.values():  # A faulty adapter would otherwise end the engine at its first request.
            engine.add_lora(adapter)
        self._core.model_executor.register_failure_callback(lambda: parent.fail("one of its workers died."))

    def run(self) -> None:
        messages, scheduler = self._parent.messages, self._core.scheduler
        self._parent.loaded(self._engine.vllm_config.cache_config.kv_cache_size_tokens or 0)
        while True:
            # The scheduler also has work when it must only tell the workers to forget finished requests.
            while not messages.empty() or not (scheduler.has_requests() or self._core.batch_queue):
                self._take(*messages.get())
            outputs = [self._output(each) for each in self._engine.step()]
            self._parent.send((scheduler.get_kv_cache_usage(), outputs))
            if not (outputs or self._engine.engine_core.last_step_model_executed):
                time.sleep(0.001)  # Every request waits, as for a grammar that another thread compiles.

    def _take(self, number: int, request: dict[str, Any] | None) -> None:
        from vllm.exceptions import VLLMValidationError

        if request is None:
            if self._running.pop(str(number), None):
                self._engine.abort_request([str(number)])
            return
        try:
            self._add(str(number), **request)
        except Exception as error:  # As in vLLM's own server, only this request fails.
            more = {"refusal": (str(error), error.parameter)} if isinstance(error, VLLMValidationError) else None
            if not more:
                traceback.print_exc()
            self._engine.abort_request([str(number)])
            self._parent.send((self._core.scheduler.get_kv_cache_usage(), [(number, [], "error", 0, 0, more)]))

    def _add(
        self, name: str, prompt: list[int], salt: str | None, adapter: str | None, grammar: str | None, **sampling: Any
    ) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        params = SamplingParams(
            **sampling,
            ignore_eos=True,  # The request names all its end tokens.
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            skip_clone=True,
        )
        inputs, lora = tokens_input(prompt, cache_salt=salt), self._adapters[adapter] if adapter else None
        request = self._core.scheduler.requests[self._engine.add_request(name, inputs, params, lora_request=lora)]
        # Even with ignore_eos, min_tokens would ban the checkpoint's end tokens too.
        request.sampling_params.all_stop_token_ids.intersection_update(sampling["stop_token_ids"])
        self._running[name] = _Running(request.spec_decode_metrics)

    def _output(self, result: Any) -> Output:
        running, output = self._running[result.request_id], result.outputs[0]
        drafted = accepted = 0
        if (counts := running.counts) and len(counts.per_step_drafted) > running.rounds:
            drafted, accepted = counts.per_step_drafted[-1], counts.per_step_accepted[-1]
            running.rounds = len(counts.per_step_drafted)
        more = None
        if running.is_new or output.logprobs:
            more = {"logprobs": _plain(output.logprobs), "prompt_logprobs": _plain(result.prompt_logprobs)}
            more["cached_tokens"], running.is_new = result.num_cached_tokens, False
        if result.finished:
            del self._running[result.request_id]
        return int(result.request_id), output.token_ids, output.finish_reason, drafted, accepted, more


def _plain(positions: Any) -> Any:
    """A prompt's first token has no log probability."""
    return [{token: entry.logprob for token, entry in each.items()} for each in positions or () if each is not None]
