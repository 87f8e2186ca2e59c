"""Header detection for delimited files: passages, queries, triples, runs and judgments."""

import csv
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import format_location
from colbert_pyserini.text import fields
from colbert_pyserini.utils.files import PathLike

HEAD_LINES = 20
"""The number of leading lines that are searched for a header."""

_MAX_HEADER_CHARACTERS = 100_000
_COLUMN_NAME = re.compile(r"\s*([^\W\d]+([ -][^\W\d]+)?)?\s*")
_IDENTIFIER = re.compile(r"[^\W\d][\w.-]*")
# Words that are far more often a column name than an id or a whole text.
_ID_WORDS = re.compile(
    r"slug|key|url|uri|link|name|path|file(name)?|sku|index|u?u?id|guid|ref|source|term|topic|label|identifier",
    re.IGNORECASE,
)
_TEXT_WORDS = re.compile(
    r"(\w+[ _-])?(text|body|contents?|markdown|html|description|summary|answer|message|notes?|article|comment|review"
    r"|definition|meaning|explanation|details|abstract|caption|sentence|paragraph|snippet|excerpt|transcript)",
    re.IGNORECASE,
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Header:
    """A table's header row."""

    line_number: int
    separator: str
    names: list[str]
    is_padded: bool
    """Whether spaces follow the separators."""


def split_cells(line: str, separator: str) -> list[str]:
    """Return the stripped CSV cells of `line`, without trailing empty ones. The separator " " means any whitespace."""
    line = line[:_MAX_HEADER_CHARACTERS].strip("\r\n")
    if separator == " ":
        return [cell.strip('"') for cell in line.split()]
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(
    path: PathLike,
    lines: Sequence[tuple[int, str]],
    required_columns: Sequence[Sequence[str]],
    separators: str,
    is_data_row: Callable[[str, str], bool],
    *,
    allow_partial: bool = False,
) -> Header | None:
    """Return the first line that names every required column. A title may precede it, but no data row.

    `required_columns` has the accepted names of each column, and `is_data_row` takes a line and a separator. With
    `allow_partial`, one required column suffices if all cells look like column names.
    """
    accepted_names = [set(map(fields.normalize_field_name, names)) for names in required_columns]
    for index, (line_number, line) in enumerate(lines):
        for separator in separators:
            if "\t" in line and separator not in "\t ":
                continue
            names = split_cells(line, separator)
            matches = [not accepted.isdisjoint(map(fields.normalize_field_name, names)) for accepted in accepted_names]
            has_only_names = all(map(_COLUMN_NAME.fullmatch, names))
            if len(names) < 2 or not (all(matches) or (allow_partial and has_only_names and any(matches))):
                continue
            if not any(is_data_row(previous_line, separator) for _, previous_line in lines[:index]):
                # Trailing spaces keep duplicate names distinct, so that field lookup reports them as ambiguous.
                unique_names = [name + " " * names[:column].count(name) for column, name in enumerate(names)]
                return Header(line_number, separator, unique_names, f"{separator} " in line)
            if all(matches) and has_only_names:
                location = format_location(path, line_number)
                raise InputError(f"{location}: a header with rows above it. Make it the first line.")
    return None


def is_unknown_header(first_row: Sequence[str], rows: Sequence[Sequence[str]], location: str) -> bool:
    """Return whether `first_row`, which has no known column name, differs from `rows` as a header would.

    Logs a warning that names `location` if `first_row` is shorter than `rows` but is written in their style.
    """
    cells = [cell.strip() for cell in first_row]
    if len(cells) < 2 or not rows:
        return False
    if cells == [str(column) for column in range(len(cells))]:  # pandas numbers unnamed columns.
        return not rows[0][-1].strip().isdigit()
    if not all(cell and (_COLUMN_NAME.fullmatch(cell) or _IDENTIFIER.fullmatch(cell)) for cell in cells):
        return False
    id_cell, text_cell = cells[0], cells[-1]
    if _mask_numbers(id_cell) == _mask_numbers(rows[0][0]) != id_cell:  # Such as `d1` above `d2`.
        return False
    if re.search(r"\d", rows[0][0]) or _ID_WORDS.fullmatch(id_cell):
        return True
    if _TEXT_WORDS.fullmatch(text_cell) and not any(_TEXT_WORDS.fullmatch(row[-1].strip()) for row in rows):
        return True
    if len(id_cell) < 2 or any(" " in cell for cell in cells) or not all(" " in row[-1].strip() for row in rows):
        return False
    if has_row_style := any(_has_style_of(cells, row) for row in rows):
        log.warning("%s: the row %r is read as data. If it is a header, use the names id and text.", location, cells)
    return not has_row_style


def _has_style_of(cells: Sequence[str], row: Sequence[str]) -> bool:
    """Return whether `cells` are written like `row`. Column names share one style, so mixed styles need only the id."""
    styles, row_styles = _get_cell_styles(cells), _get_cell_styles(row)
    return styles == row_styles or (len(set(styles)) > 1 and styles[0] == row_styles[0])


def _get_cell_styles(cells: Sequence[str]) -> list[tuple[bool, bool]]:
    """Return, for each cell, whether its first word is capitalized and whether that word contains a digit."""
    words = (cell.strip().partition(" ")[0] for cell in cells)
    return [(word[:1].isupper(), any(map(str.isdigit, word))) for word in words]


def _mask_numbers(docid: str) -> str:
    return re.sub(r"\d+", "#", docid.strip())
