"""The columns of a run or qrels file: millions of short lines, which Polars parses one block at a time."""

import itertools
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import polars as pl

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.header import HEAD_LINES, Header, find_header, split_cells
from colbert_pyserini.readers.text import format_location, open_file, read_lines
from colbert_pyserini.text import fields
from colbert_pyserini.utils.files import PathLike

BLOCK_CHARACTERS = 16_000_000
MAX_LINE_CHARACTERS = 100_000
# In order of preference: PyTerrier's tables have the query's text under `query`, and an internal number under `docid`.
ID_HEADINGS = {
    "qid": ("qid", "queryid", "topicid", "topic", "query"),
    "docid": ("docno", "docid", "documentid", "corpusid", "pid", "passageid", "doc", "document"),
}
_UNUSED = "unused"
# Two ids, a query, and a passage that contains words. In a run or in qrels, the fourth field is a number.
_CANDIDATE_LINE = re.compile(r"\S+\t(?!Q0\t)\S+\t[^\t]+\t(?=[^\t]*[^\W\d])(?=[^\t]*\S \S)[^\t]*+\t*$")


@dataclass(frozen=True)
class ColumnFormat:
    """A file format with the columns `qid`, `docid` and numeric ones. All other columns are ignored."""

    description: str
    """The expected content of a line, for error messages."""
    default_columns: Mapping[int, tuple[str, ...]]
    """The columns of a file without a header, by column count."""
    numeric_headings: Mapping[str, tuple[str, ...]]
    """The accepted headings of each numeric column, in order of preference."""
    accepts_candidates: bool = False
    """Whether a line may be a qid, a docid and their two texts, as in MS MARCO's top1000."""


@dataclass(frozen=True)
class _ColumnLayout:
    """The detected layout of one file. The separator " " means any whitespace."""

    columns: tuple[str, ...]
    separator: str
    is_quoted: bool
    skipped_lines: int
    ends_with_text: bool = False

    @property
    def required_columns(self) -> list[str]:
        """With whitespace as the separator all are required, since an empty field would shift the rest."""
        return [name for name in self.columns if self.separator == " " or not name.startswith(_UNUSED)]


def read_columns(path: PathLike, file_format: ColumnFormat) -> pl.DataFrame:
    """Return one row for each data line: `line`, `qid`, `docid`, and the numeric columns that the file has."""
    blocks = _read_blocks(path)
    first_block = next(blocks, "")
    layout = _detect_layout(path, first_block, file_format)
    first_block = first_block.split("\n", layout.skipped_lines)[-1]
    frames, line_number = [], layout.skipped_lines + 1
    for block in itertools.chain([first_block], blocks):
        cells = _parse_block(path, block, layout).with_row_index("line", line_number)
        if not layout.is_quoted and '"' in block and "\t" in block:
            cells = _unquote_ids(cells, layout)
        line_number += len(cells)
        frames.append(_convert_cells(path, cells, layout, file_format))
    frame = pl.concat(frames, rechunk=True)
    if frame.is_empty():
        raise InputError(f"{path} contains no data. {file_format.description}")
    return frame


def _read_blocks(path: PathLike) -> Iterator[str]:
    """Yield blocks of about `BLOCK_CHARACTERS` that end at a line ending."""
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            while block := file.read(BLOCK_CHARACTERS):
                line_tail = file.readline(MAX_LINE_CHARACTERS)
                if len(line_tail) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Is it the right file?"
                    )
                yield block + line_tail + ("" if (line_tail or block).endswith("\n") else "\n")
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        if not Path(path).is_fifo():
            deque(read_lines(path), maxlen=0)  # The slower line reader raises an error that names the line.
        raise InputError(f"Cannot read {path}: {error}.") from None


def _detect_layout(path: PathLike, block: str, file_format: ColumnFormat) -> _ColumnLayout:
    """Return the layout that the header specifies, or else the one that the first data line implies."""
    lines = enumerate((line[:MAX_LINE_CHARACTERS] for line in block[:1_000_000].split("\n")), 1)
    head = [(number, line) for number, line in lines if line.strip(",; \t")][:HEAD_LINES]
    required_columns = [*ID_HEADINGS.values(), sum(file_format.numeric_headings.values(), ())]
    header = find_header(path, head, required_columns, "\t;, ", lambda line, _: bool(_infer_layout(line, file_format)))
    if header:
        return _parse_header(header, dict(head)[header.line_number], file_format)
    first_number, first_line = next(((number, line) for number, line in head if not line.startswith("#")), (0, ""))
    for number, line in head:
        # Only leading comments are skipped, so that a malformed line above this one is reported.
        if layout := _infer_layout(line, file_format, min(number, first_number or number) - 1):
            return layout
    if first_line:
        location = format_location(path, first_number)
        raise InputError(f"{location}: cannot read {first_line[:80]!r}. {file_format.description}")
    raise InputError(f"{path} contains no data. {file_format.description}")


def _parse_header(header: Header, line: str, file_format: ColumnFormat) -> _ColumnLayout:
    headings = list(map(fields.normalize_field_name, header.names))
    columns = [f"{_UNUSED}{index}" for index in range(len(headings))]
    for name, accepted_headings in {**ID_HEADINGS, **file_format.numeric_headings}.items():
        if heading := next((heading for heading in accepted_headings if heading in headings), None):
            columns[headings.index(heading)] = name
    is_quoted = header.separator in ";," or line.startswith('"')
    return _ColumnLayout(tuple(columns), header.separator, is_quoted, header.line_number)


def _infer_layout(line: str, file_format: ColumnFormat, skipped_lines: int = 0) -> _ColumnLayout | None:
    """Return the layout that the field count of `line` implies, or None if it is not a data line."""
    if file_format.accepts_candidates and _CANDIDATE_LINE.match(line):
        columns: tuple[str, ...] = ("qid", "docid", f"{_UNUSED}2", f"{_UNUSED}3")
        return _ColumnLayout(columns, "\t", False, skipped_lines, ends_with_text=True)
    cells, separator = _split_data_line(line)
    columns = file_format.default_columns.get(min(len(cells), max(file_format.default_columns)), ())
    numbers = [cell for name, cell in zip(columns, cells, strict=False) if name in file_format.numeric_headings]
    if numbers and not pl.Series(numbers).cast(pl.Float64, strict=False).has_nulls() and cells[0] != "#":
        return _ColumnLayout(columns, separator, separator != " " or line.startswith('"'), skipped_lines)
    return None


def _split_data_line(line: str) -> tuple[list[str], str]:
    """Return the fields of `line` and their separator."""
    for separator in "" if "\t" in line else ";,":
        cells = split_cells(line, separator)
        # Otherwise the line is separated by whitespace, and `separator` is part of an id.
        if len(cells) >= 3 and len(cells[0].split()) < 3 and len(cells[1].split()) < 3:
            return cells, separator
    return split_cells(line, " "), " "


def _parse_block(path: PathLike, block: str, layout: _ColumnLayout) -> pl.DataFrame:
    """Return a row of strings for each line, including blank ones. `surplus` is the field after the last column."""
    header = layout.separator.join([*layout.columns, "surplus"]) + "\n"

    def parse_csv(text: str) -> pl.DataFrame:
        try:
            return pl.read_csv(
                (header + text).encode(),
                separator=layout.separator,
                quote_char='"' if layout.is_quoted else None,
                infer_schema=False,
                truncate_ragged_lines=True,
            )
        except pl.exceptions.PolarsError:
            raise InputError(f"{path} has an unclosed quotation mark. Remove it.") from None

    if layout.separator != " ":
        return parse_csv(block).select(pl.all().str.strip_chars().replace("", None))
    block = block.replace("\t", " ")
    cells = parse_csv(block)
    if any(cells[name].has_nulls() for name in layout.columns):  # Fields may be padded. Most files skip this step.
        while "  " in block:
            block = block.replace("  ", " ")
        cells = parse_csv(block.replace("\n ", "\n").removeprefix(" "))
    return cells


def _unquote_ids(cells: pl.DataFrame, layout: _ColumnLayout) -> pl.DataFrame:
    """Undo the quoting of TSV writers such as BEIR's, which quote an id with a quotation mark and double it."""
    ids = pl.col("qid", "docid")
    is_quoted = ids.str.contains(r'^"([^"]|"")*"$')
    if layout.separator != "\t":  # Without a header, the enclosing marks may be part of the id.
        is_quoted &= ids.str.contains('""', literal=True)
    unquoted = ids.str.slice(1).str.strip_suffix('"').str.replace_all('""', '"', literal=True)
    return cells.with_columns(pl.when(is_quoted).then(unquoted).otherwise(ids))


def _convert_cells(
    path: PathLike, cells: pl.DataFrame, layout: _ColumnLayout, file_format: ColumnFormat
) -> pl.DataFrame:
    """Validate each line, drop blank lines and comments, and convert the numeric columns to floats."""
    numeric_columns = [name for name in file_format.numeric_headings if name in layout.columns]
    values = cells.with_columns(pl.col(numeric_columns).cast(pl.Float64, strict=False))
    has_surplus = pl.col("surplus").is_not_null() & (not layout.ends_with_text)
    if layout.columns[-1] == "tag":  # trec_eval allows words after the tag. A numeric tag is a shifted score.
        has_surplus &= pl.col("tag").cast(pl.Float64, strict=False).is_not_null()
    violations = [
        pl.col(layout.required_columns).is_null(),
        ~pl.col(numeric_columns).is_finite(),
        has_surplus,
        pl.col("qid") == "#",
        *(pl.col(name) != pl.col(name).floor() for name in numeric_columns if name != "score"),
    ]
    is_invalid = values.select(pl.any_horizontal(violations)).to_series()
    if is_invalid.any():
        is_blank = pl.all_horizontal(pl.exclude("line").is_null())
        is_comment = pl.col(layout.columns[0]).str.starts_with("#").fill_null(False)
        if len(malformed := cells.filter(is_invalid).filter(~is_blank & ~is_comment)):
            _reject_line(path, malformed.row(0, named=True), layout, file_format)
        values = values.filter(~is_invalid)
    return values.select("line", "qid", "docid", *numeric_columns)


def _reject_line(path: PathLike, row: dict[str, Any], layout: _ColumnLayout, file_format: ColumnFormat) -> NoReturn:
    location, description = format_location(path, row["line"]), file_format.description
    if any(row[name] is None for name in layout.required_columns):
        raise InputError(f"{location}: a field is missing. {description}")
    for name in file_format.numeric_headings:
        value = pl.Series([row.get(name, "0")]).cast(pl.Float64, strict=False).fill_null(np.nan).item()
        if not np.isfinite(value) or (name != "score" and not value.is_integer()):
            expected = "a finite number, such as 12.5" if name == "score" else "an integer"
            raise InputError(f"{location}: the {name} is {row[name][:40]!r}, and must be {expected}. {description}")
    raise InputError(f"{location}: too many fields. An id must not contain whitespace. {description}")
