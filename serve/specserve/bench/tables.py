"""Reads the rows of a CSV or TSV file of prompts, below its header."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from ..textfile import say_once

_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20  # Titles and Excel's "sep=" line may come before the header.
_SAMPLE_CHARACTERS = 512  # The time that csv.Sniffer takes grows with the square of this.
_OPENING_QUOTE = re.compile(f'(^|[{_DELIMITERS}]) ?"')
_TITLE = ["prompts"]  # A column may have this name too.
_SURE_NAMES = {"prompt", "category"}  # The other columns' names, such as "question", are common as data.


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Row(NamedTuple):
    line: int  # the one that it starts on
    cells: list[str]  # up to the last that is filled
    width: int  # with the empty cells at its end
    after_gap: bool  # whether the row above is empty

    @property
    def names(self) -> list[str]:
        return [cell.lower() for cell in self.cells]

    def has(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.names)


def read_table(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its line, by the lowercase names of its columns. The header has one of `columns`."""
    csv.field_size_limit(2**30)
    sniffed = _sniffed_delimiter(text, columns)
    delimiter = sniffed or ("\t" if path.suffix.lower() == ".tsv" else ",")
    rows = _rows(io.StringIO(text), delimiter, one_column=not sniffed)
    if not (top := list(islice(rows, _HEADER_ROWS))):
        return
    header = _header(top, columns)
    names, start = header.names, top.index(header)
    if twice := [name for name in columns if names.count(name) > 1]:
        raise TableError(header.line, f"two columns are named {twice[0]}. Rename one of them.")
    if any(not row.cells[0].startswith("sep=") for row in top[:start]):
        say_once(f"Note: the header of {path} is on line {header.line}, so the lines above it are skipped.")
    if names == _TITLE and any(row.has(columns) for row in top[start + 1 : start + 2]):
        say_once(f"Note: line {header.line} of {path} is read as the header. If it is a title, remove it.")
    for row in chain(top[start + 1 :], rows):
        if len(row.cells) > header.width:
            raise TableError(
                row.line,
                f"{len(row.cells)} cells under a header of {header.width}. "
                f"Put a prompt that contains {delimiter!r} in double quotes, or name every column.",
            )
        if row.names == names:
            say_once(f"Note: {path} repeats its header, as joined files do. Those lines are skipped.")
        else:
            yield row.line, dict(zip(names, row.cells, strict=False))


def _sniffed_delimiter(text: str, columns: Collection[str]) -> str | None:
    """The header's delimiter, or None if it has one column. Titles and prose would mislead csv.Sniffer."""
    may_be_prose = False
    lines = io.StringIO(text)
    for line in islice(filter(str.strip, lines), _HEADER_ROWS):
        quotes, parts = line.count('"'), [line]
        while quotes % 2 and _OPENING_QUOTE.search(line) and (more := next(lines, "")):  # A cell has line breaks.
            quotes += more.count('"')
            parts.append(more)
        record = "".join(parts)
        for delimiter in _guesses(record):
            with suppress(TableError):
                row = next(_rows(parts, delimiter), None)
                if (
                    row
                    and row.width > 1
                    and row.has(_SURE_NAMES if may_be_prose and f"{delimiter} " in record else columns)
                ):
                    return delimiter
        may_be_prose |= record.strip().strip('"').lower() in columns  # It is a title, or a single column's header.
    return None


def _guesses(line: str) -> Iterator[str]:
    """The likeliest first. A column's name may have a comma in it where semicolons part the columns."""
    marks = _DELIMITERS
    with suppress(csv.Error):
        while marks:
            yield (guess := csv.Sniffer().sniff(line[:_SAMPLE_CHARACTERS], marks).delimiter)
            marks = marks.replace(guess, "")


def _rows(lines: Iterable[str], delimiter: str, one_column: bool = False) -> Iterator[_Row]:
    """Those that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not one_column, strict=True)
    line, after_gap = 1, False
    try:
        for row in reader:
            # A spreadsheet that parts its columns with semicolons does not quote a sentence for its commas.
            if one_column and all(cell.startswith(" ") for cell in row[1:]):
                row = [delimiter.join(row)]
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells, len(row), after_gap)
            line, after_gap = reader.line_num + 1, not cells
    except csv.Error as error:
        raise TableError(
            line, f'a quote is never closed, or has text after it ({error}). Write each " within a prompt as "".'
        ) from error


def _header(rows: list[_Row], columns: Collection[str]) -> _Row:
    """The first row that names a column, unless it is a title. A title has fewer cells than the header below it."""
    if not (candidates := [row for row in rows if row.has(columns)]):
        raise TableError(
            rows[0].line,
            "there is no column named prompt. "
            "Add a header row, or name the file .txt to have each line read as a prompt.",
        )
    first, above = candidates[0], {row.line: before for before, row in pairwise(rows)}
    header = max(candidates, key=lambda row: len(row.cells))
    if len(header.cells) == 1 and candidates[1:]:
        second, is_title = candidates[1], first.names == _TITLE
        follows = above[second.line] is first
        if (second.after_gap and (follows or is_title)) or (is_title and follows and second.has(_SURE_NAMES)):
            header = second
    if header is not first:
        doubt = None if first.names == _TITLE or header.after_gap or "category" in header.names else first
    else:
        before = above.get(header.line)
        is_as_wide = before and not header.after_gap and len(before.cells) >= len(header.cells) > 1
        doubt = before if is_as_wide and not header.has(_SURE_NAMES) else None
    if doubt:
        raise TableError(
            header.line,
            f"this may be the header, or data like line {doubt.line}. "
            "Put the header on the first line, with a column named prompt and a name for every other.",
        )
    return header
