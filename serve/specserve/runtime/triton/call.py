"""One request to the public model, from reading its tensors to the last response of its last choice."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from typing import Any

from ..api.errors import DeadlineExceeded, InvalidRequest, SpecserveError
from ..api.large_work import off_loop
from ..api.options import Options
from ..api.results import Chunk, Speculation, Usage
from ..api.tasks import run_together
from ..api.wire import HEALTH_CHECK_ID, MAX_PROMPT_LOGPROBS, Tensors, WireRequest, read_request, request_bytes
from ..text.generator import PreparedPrompt, TextGenerator
from .admission import Gate
from .metrics import Metrics, Tally
from .responses import Responder

_POLL_SECONDS = 0.2


class _Cancelled(SpecserveError):
    code = "CANCELLED"


@dataclass
class Instance:
    """What the calls to one instance of the model share."""

    triton: Any
    generator: TextGenerator
    gate: Gate
    metrics: Metrics
    sampling_defaults: str
    last_token_at: float = 0.0

    @property
    def last_worked_at(self) -> float:
        return max(self.last_token_at, self.generator.source.last_pass_at)


class Call:
    def __init__(self, instance: Instance, triton_request: Any, sender: Any) -> None:
        self._instance, self._triton_request, self._sender = instance, triton_request, sender
        self._arrived = time.monotonic()
        self._request = WireRequest("", Options(), False, False, True, True)  # until the real one has been read
        self._running: list[Tally] = []
        self._is_probe = False

    async def run(self, parameters: Mapping[str, object], is_probe: bool) -> Any:
        """Send every response but the last, and return that one."""
        self._is_probe = is_probe
        work = asyncio.create_task(self._work(parameters))
        try:
            # A choice checks after every round. This covers the wait for a slot, and a long prefill.
            while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                self._check_wanted()
                # A health check that is waiting for a slot succeeds as soon as the model finishes any other work.
                if is_probe and self._instance.last_worked_at > self._arrived:
                    return self.response_without_tokens("")
        finally:
            if work.cancel():
                await asyncio.gather(work, return_exceptions=True)
        return work.result()

    def response_without_tokens(self, text: str) -> Any:
        return self._only_response(Chunk(text, [], "length", Usage(1, 0), Speculation(), 0, prompt_tokens=1))

    def record_failure(self, outcome: str) -> None:
        """Each choice that was running counts as a request. So does a request that failed before any began."""
        for tally in self._running or [Tally()]:
            self._instance.metrics.record(tally, outcome)

    async def _work(self, parameters: Mapping[str, object]) -> Any:
        prepared = await self._read(parameters)
        if isinstance(prepared, Chunk):
            return self._only_response(prepared)
        waiting, unfinished = iter(range(self._request.total_choices)), self._request.total_choices
        last = None

        async def answer_in_turn(place: ExitStack) -> None:
            nonlocal unfinished, last
            with place:
                for choice in waiting:
                    response = await self._answer(prepared, choice)
                    if unfinished := unfinished - 1:
                        self._sender.send(response)
                    else:
                        last = response

        with self._instance.gate.places(self._request.total_choices) as places:
            await run_together(*map(answer_in_turn, places))
        return last

    async def _read(self, parameters: Mapping[str, object]) -> list[PreparedPrompt] | Chunk:
        """The prompts, or the result of a task that runs no model."""
        tensors = {tensor.name(): tensor.as_numpy() for tensor in self._triton_request.inputs()}
        self._request, prepared = await off_loop(request_bytes(tensors), lambda: self._prepare(tensors, parameters))
        return prepared

    def _prepare(
        self, tensors: Tensors, parameters: Mapping[str, object]
    ) -> tuple[WireRequest, list[PreparedPrompt] | Chunk]:
        generator = self._instance.generator
        request = read_request(tensors, parameters, self._instance.sampling_defaults)
        if self._is_probe and (request.options.max_tokens, request.total_choices) != (1, 1):
            raise InvalidRequest(
                f"The id {HEALTH_CHECK_ID} is for health checks, which ask for one token. Use another."
            )
        # Parsed messages take far more memory than their tokens, so they are not kept while the request waits.
        kept = replace(request, prompt="")
        if request.task != "generate":
            return kept, generator.task_result(request.task, *next(request.each_prompt()))
        prompts = [generator.prepare(prompt, options, request.echo) for prompt, options in request.each_prompt()]
        _check_prompt_logprobs(request, sum(len(prompt.encoded.ids) for prompt in prompts))
        return kept, prompts

    async def _answer(self, prompts: list[PreparedPrompt], choice: int) -> Any:
        """Send every response of a choice but its last, and return that one."""
        responder, tally = self._responder(choice), Tally(self._arrived)
        self._running.append(tally)
        prompt, index = divmod(choice, self._request.num_choices)
        async with aclosing(self._instance.generator.answer(prompts[prompt], index, self._is_probe)) as chunks:
            async for chunk in chunks:
                tally.add(chunk)
                self._instance.last_token_at = tally.last
                self._check_wanted()
                responder.add(chunk)
                await responder.send_if_due()
        response = await responder.large_response()
        self._running.remove(tally)
        if not self._is_probe:
            self._instance.metrics.record(tally, tally.finish_reason)
        return response

    def _only_response(self, chunk: Chunk) -> Any:
        responder = self._responder(0)
        responder.add(chunk)
        return responder.response()

    def _responder(self, choice: int) -> Responder:
        wanted = set(self._triton_request.requested_output_names())
        return Responder(self._instance.triton, self._sender, self._request, wanted, choice)

    def _check_wanted(self) -> None:
        if self._sender.is_cancelled():
            raise _Cancelled("The request was cancelled.")
        if (timeout := self._request.timeout) and time.monotonic() - self._arrived > timeout:
            raise DeadlineExceeded(f"The request did not finish within timeout_seconds ({timeout:g}).")


def _check_prompt_logprobs(request: WireRequest, prompt_tokens: int) -> None:
    if (alternatives := request.options.prompt_logprobs) is None:
        return
    if (count := prompt_tokens * request.num_choices * (1 + alternatives)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(
            f"prompt_logprobs asks for {count} log probabilities in all, but a request gets at most "
            f"{MAX_PROMPT_LOGPROBS}. Ask for fewer alternatives, choices or prompts.",
            param="prompt_logprobs",
        )
