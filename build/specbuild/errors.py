"""What can go wrong before and during a build."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from specserve import SpecserveError

GGUF = "GGUF is not read, so name the original checkpoint that it was made from, as a hub id or a folder"


class RecipeError(SpecserveError):
    """The recipe, or a model that it names, cannot be built as it stands."""

    exit_status = 2


class BuildError(SpecserveError):
    """A valid recipe failed to build on this machine."""


@dataclass(frozen=True)
class Finding:
    """One thing learned about a recipe. An error stops the build; a note needs no action."""

    level: Literal["error", "warning", "note"]
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()

    @property
    def labelled(self) -> str:
        return f"{self.level.capitalize()}: {self}"


def listed(problems: Iterable[object]) -> str:
    """Join problems into one message, as a list if there are several."""
    lines = [str(problem) for problem in problems]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems:", *lines])


def refuse_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        raise RecipeError(listed(errors))
