"""What a check found."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["pass", "near-tie", "bug", "skipped"]


@dataclass(frozen=True)
class Difference:
    """The first place where two greedy answers part. A token of None is the end of the answer."""

    prompt: int  # counted from 1
    run: str
    position: int  # in the answer, from 0
    after: str  # the text just before it
    expected: int | None
    found: int | None
    gap: float | None  # between the two tokens' logits; None if it was not measured or is too wide to be
    is_bug: bool
    reason: str

    def __str__(self) -> str:
        expected, found = ("the end" if token is None else f"token {token}" for token in (self.expected, self.found))
        where = f"Prompt {self.prompt}, {self.run}: position {self.position}, after {self.after!r}"
        return f"{where}, has {found} in place of {expected}. {self.reason}"


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Status
    detail: str
    differences: list[Difference] = field(default_factory=list)
