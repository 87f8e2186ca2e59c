"""Type inference for table cells. A column has one type, so `94107` remains text in a column with `02134`."""

import ast
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from colbert_pyserini.metadata.value_types import parse_boolean, parse_date, parse_number

_NULL_CELLS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"})
_FORMATTED_NUMBER = re.compile(r"[$€£¥] ?[\d.,]+|-?\d[\d.\s]*,[\d.,]+|[\d.,]+ ?[%€]")
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.+-]+)\s*,?""")
_ROWS_PER_CHECK = 100
log = logging.getLogger(__name__)


def _parse_list(cell: str) -> list[Any] | None:
    """Parse a list as Python prints it, `['a', 'b']`, or as NumPy does, without commas."""
    if cell.startswith(("['", '["')) or re.fullmatch(r"\[[-+e\d.,\s]*\]", cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = ast.literal_eval(_LIST_ITEM.sub(r"\1,", cell))
            return items if isinstance(items, list) and ... not in items else None
    return None


_PARSERS: dict[str, Callable[[str], Any]] = {
    "number": parse_number,
    "boolean": parse_boolean,
    "date": lambda cell: parse_date(cell) and cell,
    "list": _parse_list,
}


def infer_column_types(
    rows: Iterable[Mapping[str, str]], field_types: Mapping[str, str | None], path: object
) -> dict[str, str]:
    """Return the type of each column in `field_types`, which maps it to its type in the index, or to None."""
    # For each column, one example cell of each type that occurs in it.
    column_examples: dict[str, dict[str, str]] = {
        name: {} for name, field_type in field_types.items() if field_type in (None, "text")
    }
    undecided = column_examples
    for row_count, row in enumerate(rows, 1):
        if row_count % _ROWS_PER_CHECK == 0:  # A column that contains text is decided, apart from the warning.
            undecided = {name: examples for name, examples in undecided.items() if "text" not in examples}
        if not undecided:
            break
        for name, examples in undecided.items():
            if (cell := row[name].strip()) not in _NULL_CELLS:
                examples.setdefault(next((key for key in _PARSERS if _PARSERS[key](cell) is not None), "text"), cell)
    column_types = {name: field_type or "text" for name, field_type in field_types.items()}
    for name, examples in column_examples.items():
        text = examples.get("text", "")
        if len(examples) == 1 and (not field_types[name] or "list" in examples):
            (column_types[name],) = examples
        if (
            not field_types[name]
            and (len(examples) > 1 or _FORMATTED_NUMBER.fullmatch(text))
            and "list" not in examples
        ):
            cells = " and ".join(f"{cell!r:.40}" for cell in examples.values())
            log.warning("%s: the column %r is read as text, since it contains %s.", path, name, cells)
    return column_types


def parse_cell(cell: str, column_type: str) -> Any:
    """Return a cell's value, None if it is empty, or its text if it is not of `column_type`."""
    cell = cell.strip()
    if column_type == "text":
        items = _parse_list(cell) if cell.startswith(("['", '["', "[]")) else None
        return cell or None if items is None else items
    if cell in _NULL_CELLS:
        return None
    return next((value for parse in (_PARSERS[column_type], _parse_list) if (value := parse(cell)) is not None), cell)
