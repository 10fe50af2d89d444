"""Tables and plots for reports. They hold names that users chose, so no text in them is read as markup."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..runtime.api.files import users_file
from .terminal import printing, visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Console(Console):
    def render_str(self, text: str, **settings: Any) -> Text:
        """Rich passes every header, cell and paragraph through this, before it measures or draws one."""
        return super().render_str(visible(text), **settings)


def table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD)


def print_all(*parts: Table | str) -> None:
    console = _Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    with printing():
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, str))


def format_number(value: float | None, spec: str = ".1f") -> str:
    return "-" if value is None else format(value, spec)


def format_speedup(value: float | None, spread: Any) -> str:
    if value is None:
        return ""
    low, high = (f"{end:.2f}" for end in spread or (value, value))
    return f"{value:.2f}x" + (f" ({low} to {high})" if low != high else "")


def plot_label(label: str) -> str:
    return visible(label).replace("$", r"\$")  # matplotlib would read it as mathematics


def save_plot(figure: "Figure", path: Path) -> None:
    with users_file(path) as file:  # Its name may have another suffix, so the format is given.
        figure.savefig(file, format=path.suffix[1:] or None, dpi=110)
