"""Keeps track of which models a client's replicas serve, as replicas come and go."""

import asyncio
import copy
import logging
import math
import time
from dataclasses import dataclass

from ..client import AsyncClient, Replica, Replicas
from ..runtime.api.errors import DeadlineExceeded, InvalidRequest, SpecserveError, Unavailable
from ..runtime.api.results import ModelInfo

log = logging.getLogger("specserve.gateway")

_ROUTINE_SECONDS = 2.0  # Once a replica's answer is this old, it is asked again in the background.
_URGENT_SECONDS = 0.25  # For a caller that needs the latest list, it is asked again once the answer is this old.
_IDLE_SECONDS = 10.0  # If the answer is this old, callers wait for the new one.
_PATIENCE_SECONDS = 2.0  # A caller waits this long for a silent replica, if another has answered.
_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.1


@dataclass
class _Inquiry:
    """The latest question to one replica about its models."""

    task: asyncio.Task[None] | None = None
    started_at: float = -math.inf
    finished_at: float = -math.inf
    error: SpecserveError | None = None

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()


class Catalog:
    """If the client names a model, the catalog lists only that one."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._inquiries: dict[Replica, _Inquiry] = {}

    def models(self, silent_too: bool = False) -> list[ModelInfo]:
        """The models, by name. `silent_too` adds those of replicas that no longer answer."""
        replicas = [replica for replica, inquiry in self._inquiries.items() if silent_too or not inquiry.error]
        infos = (info for replica in replicas for info in replica.models or ())
        found = {(info.name, info.target or "", info.adapters): info for info in infos}
        return [found[key] for key in sorted(found) if self._client.model in (None, key[0])]

    @property
    def silent_replicas(self) -> int:
        return sum(bool(inquiry.error) or replica.models is None for replica, inquiry in self._inquiries.items())

    async def refresh(self, urgent: bool = False) -> None:
        """Ask the replicas that are due. Raise if no model is being served.

        This waits only for replicas that have no recent answer, unless it is `urgent`.
        """
        replicas = await self._client.current_replicas(urgent)
        self._inquiries = {each: self._inquiries.get(each) or _Inquiry() for each in replicas.candidates()}
        for replica, inquiry in self._inquiries.items():
            age = time.monotonic() - inquiry.finished_at
            if not inquiry.is_running and age > (_URGENT_SECONDS if urgent else _ROUTINE_SECONDS):
                inquiry.started_at = time.monotonic()
                inquiry.task = asyncio.create_task(self._ask(replicas, replica, inquiry))
        while tasks := self._worth_waiting_for(urgent):
            await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not self.models():
            error = next((inquiry.error for inquiry in self._inquiries.values() if inquiry.error), None)
            # Many callers may be told of one failure, and each needs a traceback of its own.
            raise copy.copy(error) or InvalidRequest(f"{self._client.url} does not serve this model.", param="model")

    def _worth_waiting_for(self, urgent: bool) -> list[asyncio.Task[None]]:
        def is_worth_it(inquiry: _Inquiry) -> bool:
            is_outdated = not inquiry.error and inquiry.started_at - inquiry.finished_at > _IDLE_SECONDS
            is_late = time.monotonic() - inquiry.started_at > _PATIENCE_SECONDS
            return ((urgent or is_outdated) and not is_late) or not self.models()

        return [each.task for each in self._inquiries.values() if each.task and each.is_running and is_worth_it(each)]

    async def _ask(self, replicas: Replicas, replica: Replica, inquiry: _Inquiry) -> None:
        replicas.hold(replica)
        try:
            if replica in replicas.candidates():  # Its address may have gone since the task was made.
                replica.models, inquiry.error = await self._client.models_of(replica, _TIMEOUT_SECONDS), None
        except SpecserveError as caught:
            error = caught
            if isinstance(caught, (DeadlineExceeded, InvalidRequest)):  # No caller's request is to blame for these.
                error = Unavailable(f"{replica.url} did not say what it serves. Check that it is running.")
            if type(error) is SpecserveError:  # Its release is too old, so it must not even be a last resort.
                replica.models = []
            if type(error) is not type(inquiry.error) and not replicas.closed:
                log.warning("%s", error)
            inquiry.error = error
            replicas.note_failure(replica, inquiry.started_at)
        finally:
            inquiry.finished_at = time.monotonic()
            replicas.give_back(replica)
