"""Progress, always on standard error: bars on a terminal, and plain lines in a log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .terminal import show, visible

Item = TypeVar("Item")


def say(message: str) -> None:
    show(message, err=True)


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        say(description)
        for done, item in enumerate(items, 1):
            yield item
            if len(items) >= 8 and 4 * done // len(items) > 4 * (done - 1) // len(items):
                say(f"  {done}/{len(items)}")
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, redirect_stdout=False) as bar:
        yield from bar.track(items, description=visible(description))


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """Show that something of unknown length is going on."""
    from rich import progress
    from rich.console import Console

    say(description)
    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        bar.add_task(description, total=None)
        yield
