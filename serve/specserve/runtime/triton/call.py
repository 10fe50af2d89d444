"""One request to the public model, from reading its tensors to the last response of its last choice."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from typing import Any

from ..api.errors import DeadlineExceeded, InvalidRequest, SpecserveError
from ..api.limits import MAX_PROMPT_LOGPROBS
from ..api.results import Chunk, Speculation, Usage
from ..api.tasks import LARGE_BYTES, in_thread, run_together
from ..api.tensor_cache import TensorCache
from ..api.wire import DESCRIBE_ID, HEALTH_CHECK_ID, Tensors, WireRequest, is_stop, read_request
from ..text.generator import PreparedPrompt, TextGenerator
from .admission import Gate
from .metrics import CacheSampler, Metrics, Tally
from .responses import Responder
from .stops import Stops

_POLL_SECONDS = 0.2


class _Cancelled(SpecserveError):
    code = "CANCELLED"

    def __init__(self) -> None:
        super().__init__("The request was cancelled.")


@dataclass
class Instance:
    """What the calls to one instance of the model share."""

    triton: Any
    tensors: TensorCache
    generator: TextGenerator
    gate: Gate
    metrics: Metrics
    caches: CacheSampler
    stops: Stops
    sampling_defaults: str
    last_token_at: float = 0.0

    @property
    def last_worked_at(self) -> float:
        return max(self.last_token_at, self.generator.source.last_pass_at)


class Call:
    def __init__(self, instance: Instance, triton_request: Any, sender: Any) -> None:
        self._instance, self._triton_request, self._sender = instance, triton_request, sender
        self._arrived = time.monotonic()
        # This stands in until the real request has been read. A description is sent without reading it at all.
        self._request = WireRequest(flags=frozenset({"return_num_input_tokens", "return_num_output_tokens"}))
        self._running: list[Tally] = []
        self._is_counted = True  # in the metrics
        self._is_probe = False

    async def run(self) -> Any:
        """Send every response but the last, and return that one.

        A health probe is an ordinary request for one token, except that it skips the queue, is left out of the metrics
        and of the KV cache, and may end early.
        """
        instance, parameters = self._instance, _parameters(self._triton_request)
        # Triton 2.51's /generate route passes the id as a parameter.
        request_id = str(parameters.pop("id", None) or self._triton_request.request_id())
        if request_id == DESCRIBE_ID:
            return await self._only_response(_without_tokens(json.dumps({"exact": instance.generator.exact})))
        tensors = {tensor.name(): tensor.as_numpy() for tensor in self._triton_request.inputs()}
        if is_stop(tensors):
            self._is_counted = False
            instance.stops.stop(request_id)
            return await self._only_response(_without_tokens(""))
        self._is_probe = request_id == HEALTH_CHECK_ID
        self._is_counted = not self._is_probe
        with instance.gate.probe() if self._is_probe else instance.gate.request(), instance.caches.request():
            work = asyncio.create_task(self._work(tensors, parameters))
            with instance.stops.watching(request_id, work.cancel):
                return await self._supervise(work)

    def record_failure(self, outcome: str) -> None:
        """Each choice that was running counts as a request. So does a request that failed before any began."""
        for tally in self._running or [Tally()]:
            self._record(tally, outcome)

    async def _supervise(self, work: asyncio.Task[Any]) -> Any:
        """A stop cancels the work at once. Asking Triton about a reset costs a round trip, so that is polled here."""
        try:
            while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                if self._sender.is_cancelled():
                    raise _Cancelled
                self._check_timeout()
                # Any pass that the model has finished since a probe arrived shows that the model is alive.
                if self._is_probe and self._instance.last_worked_at > self._arrived:
                    return await self._only_response(_without_tokens(""))
        finally:
            if work.cancel():
                await asyncio.gather(work, return_exceptions=True)
        if work.cancelled():
            raise _Cancelled
        return work.result()

    async def _work(self, tensors: Tensors, parameters: Mapping[str, object]) -> Any:
        self._request, prepared = await in_thread(lambda: self._prepare(tensors, parameters), _is_large(tensors))
        tensors.clear()  # They may be large, and the request may have long to wait.
        if isinstance(prepared, Chunk):
            return await self._only_response(prepared)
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

    def _prepare(
        self, tensors: Tensors, parameters: Mapping[str, object]
    ) -> tuple[WireRequest, list[PreparedPrompt] | Chunk]:
        """Return the request, with its prepared prompts or with the result of a task that runs no model."""
        generator = self._instance.generator
        request = read_request(tensors, parameters, self._instance.sampling_defaults)
        if self._is_probe and (request.options.max_tokens, request.total_choices) != (1, 1):
            raise InvalidRequest(
                f"The id {HEALTH_CHECK_ID} is for health checks, which ask for one token. Use another."
            )
        # Parsed messages take far more memory than their tokens, so they are not kept while the request waits.
        kept = replace(request, prompt="")
        if request.task != "generate":
            return kept, generator.run_task(request.task, *next(request.each_prompt()))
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
                self._check_timeout()
                responder.add(chunk)
                await responder.send_if_due(self._instance.generator.source.is_behind)
        response = await responder.response()
        self._running.remove(tally)
        self._record(tally, tally.finish_reason)
        return response

    def _record(self, tally: Tally, outcome: str) -> None:
        if self._is_counted:
            self._instance.metrics.record(tally, outcome)

    async def _only_response(self, chunk: Chunk) -> Any:
        responder = self._responder(0)
        responder.add(chunk)
        return await responder.response()

    def _responder(self, choice: int) -> Responder:
        wanted = set(self._triton_request.requested_output_names())
        return Responder(self._instance.triton, self._instance.tensors, self._sender, self._request, wanted, choice)

    def _check_timeout(self) -> None:
        if (timeout := self._request.timeout) and time.monotonic() - self._arrived > timeout:
            raise DeadlineExceeded(f"The request did not finish within timeout_seconds ({timeout:g}).")


def _parameters(triton_request: Any) -> dict[str, object]:
    try:
        return dict(json.loads(triton_request.parameters() or "{}"))
    except ValueError as error:
        raise InvalidRequest("A parameter is not valid UTF-8. This model takes only its inputs.") from error


def _is_large(tensors: Tensors) -> bool:
    """An array of strings holds only pointers. They are counted first, so that a huge array is never walked."""
    size = sum(each.nbytes for each in tensors.values())
    strings = (item for each in tensors.values() if each.dtype == object for item in each.flat)
    return size > LARGE_BYTES or size + sum(map(len, strings)) > LARGE_BYTES


def _without_tokens(text: str) -> Chunk:
    return Chunk(text, [], "length", Usage(1, 0), Speculation(), 0, prompt_tokens=1)


def _check_prompt_logprobs(request: WireRequest, prompt_tokens: int) -> None:
    if (alternatives := request.options.prompt_logprobs) is None:
        return
    if (count := prompt_tokens * request.num_choices * (1 + alternatives)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(
            f"prompt_logprobs asks for {count} log probabilities in all, but a request gets at most "
            f"{MAX_PROMPT_LOGPROBS}. Ask for fewer alternatives, choices or prompts.",
            param="prompt_logprobs",
        )
