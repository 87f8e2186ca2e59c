"""TSV and CSV files, with or without a header. Cells are parsed by the `csv` module and remain strings."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.header import HEAD_LINES, Header, find_header, is_unknown_header
from colbert_pyserini.readers.text import NumberedLines, Records, format_location, get_suffix
from colbert_pyserini.utils.files import PathLike
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS

type _Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_SEPARATORS = "\t,;|"
_ID_AND_QUOTED_TEXT = re.compile(r'([^\t]*)\t"((?:[^"]++|"")*+)"\s*')


@dataclass(frozen=True)
class TableSchema:
    """The column names that identify a table's header, and those to use without one."""

    id_names: tuple[str, ...]
    text_names: tuple[str, ...]
    default_names: tuple[str, ...]
    """The columns of a file without a header. If empty, they are named "1", "2" and so on."""
    rename_hint: str = "rename its columns"
    """The advice in the error for a header with unknown names."""


def read_table(path: PathLike, lines: NumberedLines, schema: TableSchema) -> Records:
    """Yield each row's cells by column name. Blank rows and repetitions of the header are skipped."""
    head = list(islice(dropwhile(lambda row: row[1].isspace(), lines), HEAD_LINES))
    if not head:
        return
    if header := find_table_header(path, head, schema, allow_partial=True):
        separator, names = header.separator, header.names
        body = chain((row for row in head if row[0] > header.line_number), lines)
        rows = _parse_csv(path, body, separator, is_padded=header.is_padded)
    else:
        separator, rows = _parse_headerless(path, head, lines)
        sample = list(islice(rows, HEAD_LINES))
        names = _get_default_names(path, sample, schema) if sample else []
        rows = chain(sample, rows)

    column_count = len(names)
    for line_number, cells in rows:
        if header and (not any(map(str.strip, cells)) or cells == names):
            continue
        while len(cells) > column_count and not cells[-1].strip():
            cells.pop()
        if len(cells) > column_count == 2 and separator == "\t" and not header:
            cells = [cells[0], "\t".join(cells[1:])]
        if len(cells) != column_count:
            raise InputError(
                f"{format_location(path, line_number)}: expected {column_count} columns separated by {separator!r}, "
                f"got {len(cells)}. Text that contains the separator or a line break needs a header row and quotation "
                "marks, or JSON Lines."
            )
        yield line_number, dict(zip(names, cells)), None  # noqa: B905 (the lengths were just compared)


def find_table_header(
    path: PathLike, lines: Iterable[tuple[int, str]], schema: TableSchema, *, allow_partial: bool = False
) -> Header | None:
    """Return the header among the leading `lines` that names an id and a text column; with `allow_partial`, either."""
    head = _drop_blank_rows(islice(lines, HEAD_LINES))
    required_columns = (schema.id_names, schema.text_names)
    return find_header(path, head, required_columns, _SEPARATORS, _is_data_row, allow_partial=allow_partial)


def _drop_blank_rows(lines: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    return [(number, line) for number, line in lines if line.strip(_SEPARATORS + ' "\r\n')]


def _is_data_row(line: str, separator: str) -> bool:
    """Return whether `line` begins with an id and a separator, which a title does not."""
    return re.match(rf"[^\s{separator}]+[{separator}].*\w", line) is not None


def _parse_headerless(path: PathLike, head: list[tuple[int, str]], tail: NumberedLines) -> tuple[str, Iterator[_Row]]:
    """Return the separator and the non-blank rows of a table that has no header."""
    _, first_line = (_drop_blank_rows(head) or head)[0]
    is_csv = get_suffix(path) == ".csv"
    separator = next((character for character in first_line if character in _SEPARATORS), ",") if is_csv else "\t"
    if is_csv or first_line.startswith('"'):
        rows = _parse_csv(path, chain(head, tail), separator, is_padded=False)
    else:  # MS MARCO's files have no quoting, and many of their passages begin with a quotation mark.
        rows = ((number, _split_unquoted(line)) for number, line in chain(head, tail))
    return separator, (row for row in rows if any(map(str.strip, row[1])))


def _split_unquoted(line: str) -> list[str]:
    """Split at tabs. Quotation marks are text unless they enclose a tab or doubled marks, as a spreadsheet's do."""
    if '\t"' in line and (match := _ID_AND_QUOTED_TEXT.fullmatch(line)) and ('""' in match[2] or "\t" in match[2]):
        return [match[1], match[2].replace('""', '"')]
    return line.rstrip("\r\n").split("\t")


def _get_default_names(path: PathLike, sample: list[_Row], schema: TableSchema) -> list[str]:
    """Return the column names of a table without a header. Raises `InputError` if its first row is ambiguous."""
    (line_number, first_row), other_rows = sample[0], [cells for _, cells in sample[1:]]
    names = schema.default_names
    if not names:
        return [str(column + 1) for column in range(len(first_row))]
    location = format_location(path, line_number)
    hint = f"put a header row above it that names the columns {', '.join(names)}."
    if is_unknown_header(first_row, other_rows, location):
        raise InputError(
            f"{location}: the header ({', '.join(first_row)[:200]}) is unknown. Is this line a header? "
            f"If so, {schema.rename_hint}. If not, {hint}"
        )
    first_cell = first_row[0].strip()
    is_title = len(first_cell) > 2 and not re.fullmatch(r"\S*\d\S*", first_cell)
    if is_title and any(len(cells) > 1 for cells in other_rows) and not any(map(str.strip, first_row[1:])):
        raise InputError(
            f"{location}: {first_row[0][:60]!r} is the row's only cell. If it is a title, remove it. If not, {hint}"
        )
    if all(any(map(str.strip, cells[len(names) :])) for _, cells in sample):
        raise InputError(f"{location}: {len(first_row)} columns and no header. To identify them, {hint}")
    return list(names)


def _parse_csv(path: PathLike, lines: NumberedLines, separator: str, *, is_padded: bool) -> Iterator[_Row]:
    """Yield rows under CSV's quoting rules."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PASSAGE_CHARACTERS + 1))
    row_lines: list[tuple[int, str]] = []

    def track_lines() -> Iterator[str]:
        for numbered_line in lines:
            row_lines.append(numbered_line)
            yield numbered_line[1]

    reader = csv.reader(track_lines(), delimiter=separator, skipinitialspace=is_padded, strict=True)
    while True:
        row_lines.clear()
        try:
            cells = next(reader)
            if separator == "\t" and any(_is_tsv_row(line, len(cells)) for _, line in row_lines[1:]):
                raise csv.Error("it includes the following rows")
        except StopIteration:
            return
        except csv.Error as error:
            if separator != "\t" or len(row_lines) > 1:
                raise InputError(
                    f"{format_location(path, row_lines[0][0])}: a quoted field is malformed ({error}). "
                    "Enclose the field in quotation marks, and double those inside it."
                ) from None
            cells = row_lines[0][1].rstrip("\r\n").split("\t")  # The marks are text, as in `"Yes," she said`.
        yield row_lines[0][0], cells


def _is_tsv_row(line: str, column_count: int) -> bool:
    return line.count("\t") == column_count - 1 and re.match(r'[^\s"]+\t', line) is not None
