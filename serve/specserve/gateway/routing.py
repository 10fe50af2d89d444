"""Which model a request is for, and the client that reaches it."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from ..client import AsyncClient, Catalog
from ..runtime.api.errors import SpecserveError, brief
from ..runtime.api.results import ModelInfo
from .errors import ApiError

_INFO_SECONDS = 60  # the replicas may be replaced by others
_ANY_MODEL = "tgi"  # TGI's clients send this whatever is served.


class Router(Protocol):
    async def models(self) -> list[ModelInfo]: ...

    async def route(self, name: str | None) -> tuple[AsyncClient, ModelInfo]: ...

    async def check_health(self) -> None: ...


def router_for(client: AsyncClient) -> Router:
    return EveryModel(Catalog(client)) if not client.model else OneModel(client)


class OneModel:
    """Serves the model that its client names."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._info: ModelInfo | None = None
        self._asked_at = 0.0

    async def models(self) -> list[ModelInfo]:
        if self._info is None or time.monotonic() - self._asked_at > _INFO_SECONDS:
            self._info, self._asked_at = await self._client.describe(), time.monotonic()
        return [self._info]

    async def route(self, name: str | None) -> tuple[AsyncClient, ModelInfo]:
        models = await self.models()
        if not _matching(models, name):
            raise _unknown(name, models)
        return self._client, models[0]

    async def check_health(self) -> None:
        await self._client.check_health()


class EveryModel:
    """Serves whatever the replicas do."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def models(self) -> list[ModelInfo]:
        await self._catalog.refresh(urgent=True)
        return list({info.name: info for info in self._catalog.models()}.values())

    async def route(self, name: str | None) -> tuple[AsyncClient, ModelInfo]:
        catalog = self._catalog
        try:
            await catalog.refresh()
            found = _matching(catalog.models(), name)
        except SpecserveError:
            found = []
        if len(_names(found)) != 1:
            await catalog.refresh(urgent=True)
            # A model whose replicas are all silent is still tried, so that its callers get a 503 and try again.
            found = _matching(catalog.models(), name) or _matching(catalog.models(silent_too=True), name)
        if not found:
            raise _unknown(name, catalog.models(), catalog.silent_replicas)
        if len(names := _names(found)) > 1:
            given = f"is {brief(name)}, which fits" if name else "is missing, and this server has"
            raise ApiError(400, f"model {given} several models: {', '.join(names)}. Name one of them.", "model")
        info = found[0]
        return catalog.client_for(info, by_target=bool(name) and name == info.target != info.name), info

    async def check_health(self) -> None:
        """One model that makes tokens is enough, so that one that is down does not take the others out of service."""
        clients = [self._catalog.client_for(info) for info in await self.models()]
        checks = [asyncio.create_task(client.check_health()) for client in clients]
        try:
            for left, check in zip(reversed(range(len(checks))), asyncio.as_completed(checks), strict=True):
                try:
                    return await check
                except SpecserveError:
                    if not left:
                        raise
        finally:
            for task in checks:
                task.cancel()
            await asyncio.gather(*checks, return_exceptions=True)


def _matching(models: Sequence[ModelInfo], name: str | None) -> list[ModelInfo]:
    """A model's own name counts before the hub id of another's target."""
    if named := [info for info in models if info.name == name]:
        return named
    return [info for info in models if not name or name in (info.target, _ANY_MODEL)]


def _names(models: Sequence[ModelInfo]) -> list[str]:
    return sorted({info.name for info in models})


def _unknown(name: str | None, models: Sequence[ModelInfo], silent_replicas: int = 0) -> ApiError:
    message = f"There is no model {brief(name)}. This server has {', '.join(_names(models))}."
    if silent_replicas:
        message += f" It has no answer from {silent_replicas} of its model servers, so try again if one is starting."
    return ApiError(404, message, "model", "model_not_found")
