"""Reads the rows of a CSV or TSV file of prompts, below its header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..runtime.api.errors import brief

PROMPT_COLUMNS = ("messages", "turns", "prompt", "question", "text")

_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20  # Titles and Excel's "sep=" line may come before the header.
# A column's name has two words at most, and is not a number or a sentence. pandas names its index "Unnamed: 0".
_NAME = re.compile(r"|unnamed: \d+|(?!\d+$)[\w#./-]+( [\w#%./()-]+)?(?<!\.)")


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Row(NamedTuple):
    line: int  # the line that the row starts on
    written: str
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        """The cells read as column names, without the empty ones at the end."""
        names = [cell.strip().lower() for cell in self.cells]
        while not names[-1]:
            names.pop()
        return names

    @property
    def prompt_columns(self) -> list[str]:
        return [name for name in self.names if name in PROMPT_COLUMNS]


def read_table(text: str, usual_delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line and its cells by lowercase column name. A one-column table has `usual_delimiter`."""
    csv.field_size_limit(2**30)
    lines = io.StringIO(text).readlines()
    if not (header := _header(lines, usual_delimiter)):
        return
    names = header.names
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise TableError(header.line, f"two columns are named {brief(twice[0])}. Rename one of them.")
    for row in islice(_rows(lines, header.delimiter, header.line, padded=len(header.cells) > 1), 1, None):
        # Skip a repeated header, which comes from joining files, and the rule below a Markdown header.
        if row.names == names or re.fullmatch(r"\|[ :|-]+\|\s*", row.written):
            continue
        if sorted(row.names) == sorted(names) or is_header(row.written):
            raise TableError(
                row.line,
                f"{brief(row.written.strip())} looks like a second header, unlike that on line {header.line}. "
                "Give the file one header, and remove a title that names a prompt column.",
            )
        yield row.line, dict(zip(names, _cells(row, header), strict=False))


def is_header(line: str) -> bool:
    """Whether the line is surely a header: it has only short names, and they include typical column names."""
    names = {name.strip(' "\n') for name in re.split(f"[{_DELIMITERS}]", line.lower())}
    is_sure = "prompt" in names or (names & {*PROMPT_COLUMNS} and names & {"category", "id", "answer"})
    return bool(is_sure) and all(map(_NAME.fullmatch, names))


def _header(lines: Sequence[str], usual_delimiter: str) -> _Row | None:
    """The first row that names exactly one prompt column, with the delimiter that gives it the most cells."""
    tops = {
        delimiter: list(islice(_rows(lines, delimiter, strict=False), _HEADER_ROWS))
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS)
    }
    if not all(tops.values()):
        return None
    named = [row for rows in tops.values() for row in rows if row.prompt_columns]
    named.sort(key=lambda row: (row.line, -len(row.cells)))
    header = next((row for row in named if len(row.prompt_columns) == 1), None)
    if header and not _may_be_data(header, tops[header.delimiter]):
        return header
    if named and (first := named[0]) is not header:
        columns = " and ".join(first.prompt_columns)
        raise TableError(first.line, f"the columns {columns} could each hold the prompt. Rename all but one.")
    if header:
        raise TableError(
            header.line,
            f"{brief(header.written.strip())} may be the header, or a row of a table that has none. "
            "Begin the table with a header that has a column named prompt.",
        )
    raise TableError(
        tops[usual_delimiter][0].line,
        f"there is no column named prompt, question or text in the first {_HEADER_ROWS} rows. "
        "Add a header row, or name the file .txt to have each line read as a prompt.",
    )


def _may_be_data(row: _Row, top: Sequence[_Row]) -> bool:
    """`question` and `text` may be data, such as categories. A header has no sentences, and no full row above it."""
    if "prompt" in row.names or "category" in row.names:
        return False
    above = [each for each in top if each.line + each.written.count("\n") == row.line and each.line < row.line]
    return not all(map(_NAME.fullmatch, row.names)) or any(len(each.names) >= len(row.names) > 1 for each in above)


def _cells(row: _Row, header: _Row) -> list[str]:
    """Return one cell for each of the header's columns. Raise if the row has too many or too few, or is ambiguous."""
    delimiter, width = header.delimiter, len(header.names)
    # A spreadsheet that separates its columns with semicolons does not quote a sentence that has commas.
    if len(header.cells) == 1 and not row.written.lstrip().startswith('"'):
        sentence = row.written.strip()
        if sentence.count(delimiter) == sentence.count(f"{delimiter} "):
            return [sentence]
    advice = f"Put a prompt that contains {delimiter!r} or a line break in double quotes"
    if len(row.names) > width:
        raise TableError(row.line, f"{len(row.names)} cells under a header of {width}. {advice}, or name every column.")
    if len(row.cells) < width:
        raise TableError(row.line, f"only {len(row.cells)} of the header's {width} cells. {advice}, or add the rest.")
    column = header.names.index(header.prompt_columns[0])
    if column + 1 < width and delimiter in ",;" and f"{delimiter} " not in header.written:
        prompt, following = row.cells[column : column + 2]
        if following and (sentence := f"{prompt}{delimiter} {following}") in row.written:
            raise TableError(
                row.line, f"{brief(sentence)} may be one cell or two. {advice}, or remove the space after it."
            )
    # Space within quotes is part of the prompt, as the indentation of code is.
    return [cell if cell.strip() and _quoted(cell) in row.written else cell.strip() for cell in row.cells]


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _rows(
    lines: Sequence[str], delimiter: str, first_line: int = 1, padded: bool = True, strict: bool = True
) -> Iterator[_Row]:
    """Yield the rows that are not empty. With `padded`, spaces may stand between a delimiter and an opening quote."""
    reader = csv.reader(lines[first_line - 1 :], delimiter=delimiter, skipinitialspace=padded, strict=strict)
    line = first_line
    try:
        for cells in reader:
            following = first_line + reader.line_num
            if any(map(str.strip, cells)):
                yield _Row(line, "".join(lines[line - 1 : following - 1]), cells, delimiter)
            line = following
    except csv.Error as error:
        raise TableError(
            line,
            f"a quote is never closed, or has text or a space after it ({error}). "
            'Put the whole cell in double quotes, and write each " within it as "".',
        ) from error
