"""From a recipe to a model repository. This is the half of specserve that runs in CI."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .local import LocalClient

__all__ = ["LocalClient"]


def __getattr__(name: str) -> object:
    if name == "LocalClient":  # it brings in gRPC, numpy and pydantic
        from .local import LocalClient

        return LocalClient
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
