"""Works out which model a request is for, and gives a client that reaches it."""

import asyncio
from collections.abc import Sequence

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, brief
from ..runtime.api.results import ModelInfo
from .catalog import Catalog
from .errors import ApiError

_ANY_MODEL = "tgi"  # TGI's clients send this whatever is served.


class Router:
    def __init__(self, client: AsyncClient) -> None:
        self._client, self._catalog = client, Catalog(client)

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
        return self._client.for_model(info.name, name if name and name == info.target else info.name), info

    async def check_health(self) -> None:
        """Pass if any model generates, so that one model that is down does not take the others out of service."""
        clients = [self._client.for_model(info.name, info.name) for info in await self.models()]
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
    """A model's own name wins over the hub id of another model's target."""
    if named := [info for info in models if info.name == name]:
        return named
    return [info for info in models if not name or name in (info.target, _ANY_MODEL)]


def _names(models: Sequence[ModelInfo]) -> list[str]:
    return sorted({info.name for info in models})


def _unknown(name: str | None, models: Sequence[ModelInfo], silent_replicas: int) -> ApiError:
    message = f"There is no model {brief(name)}. This server has {', '.join(_names(models))}."
    if silent_replicas:
        message += f" It has no answer from {silent_replicas} of its model servers, so try again if one is starting."
    return ApiError(404, message, "model", "model_not_found")
