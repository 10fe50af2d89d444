"""Which models a client's replicas serve, as they come and go."""

import asyncio
import copy
import logging
import math
import time
from dataclasses import dataclass

from tritonclient.grpc import service_pb2

from ..runtime.api.errors import DeadlineExceeded, InvalidRequest, SpecserveError, Unavailable
from ..runtime.api.results import ModelInfo
from ._async import AsyncClient
from ._base import model_info, public_models
from ._replicas import Replica

log = logging.getLogger("specserve.client")

_ROUTINE_SECONDS = 2.0  # A replica is asked again, with no call waiting for it, once its answer is this old.
_URGENT_SECONDS = 0.25  # This is the same for a caller that wants the latest.
_IDLE_SECONDS = 10.0  # An answer of this age is not relied on.
_PATIENCE_SECONDS = 2.0  # A caller waits this long for a silent replica, if another has answered.
_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.1


@dataclass
class _Inquiry:
    """The last time that one replica was asked."""

    task: asyncio.Task[None] | None = None
    started_at: float = -math.inf
    finished_at: float = -math.inf
    error: SpecserveError | None = None

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()


class Catalog:
    """Asks each replica of an AsyncClient what it serves, and makes a client for each model, on the same channels."""

    def __init__(self, client: AsyncClient) -> None:
        self._client, self._replicas = client, client._replicas
        self._inquiries: dict[Replica, _Inquiry] = {}

    def models(self, silent_too: bool = False) -> list[ModelInfo]:
        """What is served, in order of name. `silent_too` adds what the replicas that no longer answer served last."""
        replicas = [replica for replica, inquiry in self._inquiries.items() if silent_too or not inquiry.error]
        found = {(info.name, info.target or ""): info for replica in replicas for info in replica.models or ()}
        return [found[key] for key in sorted(found)]

    @property
    def silent_replicas(self) -> int:
        return sum(bool(inquiry.error) or replica.models is None for replica, inquiry in self._inquiries.items())

    def client_for(self, info: ModelInfo, by_target: bool = False) -> AsyncClient:
        """It uses the replicas that serve a model of this name, or of this target. It needs no closing."""
        client = copy.copy(self._client)
        client.model, client._route = info.name, info.target if by_target else info.name
        return client

    async def refresh(self, urgent: bool = False) -> None:
        """Ask the replicas that are due. Raise if no model is being served.

        It waits only for replicas of which nothing recent is known, or for all if it is `urgent`.
        """
        attempts = self._client._attempts(None)
        for pause in self._replicas.lookup_pauses(urgent):
            if not attempts.deadline.remaining:
                break
            await asyncio.sleep(pause)
        self._inquiries = {each: self._inquiries.get(each) or _Inquiry() for each in self._replicas.candidates()}
        for replica, inquiry in self._inquiries.items():
            age = time.monotonic() - inquiry.finished_at
            if not inquiry.is_running and age > (_URGENT_SECONDS if urgent else _ROUTINE_SECONDS):
                inquiry.started_at, inquiry.task = time.monotonic(), asyncio.create_task(self._ask(replica, inquiry))
        while tasks := self._worth_waiting_for(urgent):
            await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for channel in self._replicas.spent_channels():
            await channel.close()
        if not self.models():
            errors = (inquiry.error for inquiry in self._inquiries.values() if inquiry.error)
            # Many callers may be told of one failure, and each needs a traceback of its own.
            raise copy.copy(next(errors, None)) or Unavailable(
                f"{self._client.url} has no specserve model ready. Wait for it, or check the address."
            )

    def _worth_waiting_for(self, urgent: bool) -> list[asyncio.Task[None]]:
        def is_worth_it(inquiry: _Inquiry) -> bool:
            is_outdated = not inquiry.error and inquiry.started_at - inquiry.finished_at > _IDLE_SECONDS
            is_late = time.monotonic() - inquiry.started_at > _PATIENCE_SECONDS
            return ((urgent or is_outdated) and not is_late) or not self.models()

        return [each.task for each in self._inquiries.values() if each.task and each.is_running and is_worth_it(each)]

    async def _ask(self, replica: Replica, inquiry: _Inquiry) -> None:
        self._replicas.hold(replica)
        try:
            if replica in self._replicas.candidates():  # Its address may have gone since the task was made.
                replica.models, inquiry.error = await self._models_of(replica), None
        except SpecserveError as caught:
            error = caught
            if isinstance(caught, (DeadlineExceeded, InvalidRequest)):  # No caller's request is to blame for these.
                error = Unavailable(f"{replica.url} did not say what it serves. Check that it is running.")
            if type(error) is not type(inquiry.error) and not self._replicas.closed:
                log.warning("%s", error)
            inquiry.error = error
            self._replicas.note_failure(replica, inquiry.started_at)
        finally:
            inquiry.finished_at = time.monotonic()
            self._replicas.give_back(replica)

    async def _models_of(self, replica: Replica) -> list[ModelInfo]:
        client = self._client
        attempts = client._attempts(_TIMEOUT_SECONDS)
        client._connect(replica)
        with attempts.translating(replica):
            names = public_models(await client._ready_models(replica, attempts))
            if not names:
                raise Unavailable(f"{replica.url} has no specserve model ready. Wait for it, or check the address.")
            requests = [service_pb2.ModelConfigRequest(name=name) for name in names]
            return [
                model_info((await replica.stub.ModelConfig(request, **client._within(attempts))).config)
                for request in requests
            ]
