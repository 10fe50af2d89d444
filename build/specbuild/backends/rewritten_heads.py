"""The part of a builder that gives its engine each head in a layout of that engine's choosing."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

from specserve.runtime.api.heads import HeadShape
from specserve.runtime.api.manifest import Role

from ..errors import RecipeError
from ..models.config import Config
from ..models.heads import HeadPlan
from ..models.heads.rewriting import rewritten_head
from ..models.plan import Plan
from ..store.cache import Entry, read_json
from .delegating import DelegatingBuilder


class RewritingBuilder(DelegatingBuilder):
    @abstractmethod
    def _head_config(self, head: HeadPlan) -> Config:
        """The config.json that the engine gets. It never names code, which an engine might run."""

    @abstractmethod
    def _head_tensor_name(self, stored: str, shape: HeadShape) -> str | None:
        """The engine's name for a tensor, or None to leave it out."""

    def head_files(self, head: HeadPlan) -> Entry:
        config, shape = self._head_config(head), head.shape
        if shape and not head.is_pickled:
            backend = self._plan.recipe.backend
            return rewritten_head(head, backend, config, lambda name: self._head_tensor_name(name, shape), self._cache)
        # The engines read a pickle themselves, as weights only.
        return self._copied_head(head, {"config.json": config})

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        head = self._plan.head
        if head and head.has_files and read_json(folders["draft"] / "config.json") != self._head_config(head):
            raise RecipeError(
                f"{folders['draft']} does not hold the {head.label} in the layout that {self.ENGINE} reads. "
                "Make it with `specserve engines`."
            )
        return super().adopt(folders)
