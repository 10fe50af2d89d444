"""Works out which model a request is for, and gives a client that reaches it."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from ..client import AsyncClient
from ..runtime.api.errors import SpecserveError, brief
from ..runtime.api.results import ModelInfo
from .catalog import Catalog
from .errors import ApiError

_ANY_MODEL = "tgi"  # TGI's clients send this whatever is served.


class Choice(NamedTuple):
    """What a request's `model` stands for."""

    info: ModelInfo
    adapter: str | None = None

    @property
    def full_name(self) -> str:
        return self.info.full_name(self.adapter)


class Router:
    def __init__(self, client: AsyncClient) -> None:
        self._client, self._catalog = client, Catalog(client)

    async def choices(self) -> dict[str, Choice]:
        """Every model and adapter, by the shortest name that fits only it."""
        await self._catalog.refresh(urgent=True)
        return _choices(self._catalog.models())

    async def route(self, name: str | None) -> tuple[AsyncClient, Choice]:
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
        choice = found[0]
        route = name if name and name == choice.info.target else choice.full_name
        return self._client.for_model(choice.info.name, route), choice

    async def check_health(self) -> None:
        """Pass if any model generates, so that one model that is down does not take the others out of service."""
        names = [name for name, choice in (await self.choices()).items() if not choice.adapter]
        clients = [self._client.for_model(name, name) for name in names]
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


def _matching(models: Sequence[ModelInfo], name: str | None) -> list[Choice]:
    """A model's own name wins over an adapter's, and both win over the hub id of another model's target."""
    return (
        [Choice(info) for info in models if info.name == name]
        or [choice for choice in _adapters(models) if name in (choice.adapter, choice.full_name)]
        or [Choice(info) for info in models if not name or name in (info.target, _ANY_MODEL)]
    )


def _adapters(models: Sequence[ModelInfo]) -> list[Choice]:
    return [Choice(info, adapter) for info in models for adapter in info.adapters]


def _choices(models: Sequence[ModelInfo]) -> dict[str, Choice]:
    found = {info.name: Choice(info) for info in models}
    for choice in _adapters(models):
        is_plain = _names(_matching(models, choice.adapter)) == [choice.full_name]
        found[str(choice.adapter) if is_plain else choice.full_name] = choice
    return found


def _names(choices: Sequence[Choice]) -> list[str]:
    return sorted({choice.full_name for choice in choices})


def _unknown(name: str | None, models: Sequence[ModelInfo], silent_replicas: int) -> ApiError:
    message = f"There is no model {brief(name)}. This server has {', '.join(_choices(models))}."
    if silent_replicas:
        message += f" It has no answer from {silent_replicas} of its model servers, so try again if one is starting."
    return ApiError(404, message, "model", "model_not_found")
