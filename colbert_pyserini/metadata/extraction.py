"""Extracting metadata from a record: its fields other than the id and the text, as values that an index can store."""

import datetime
import enum
import math
import os
import re
import uuid
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from colbert_pyserini.metadata.value_types import NumberLiteral

MAX_DEPTH = 8
# Pyserini's encoded collections have such fields. They are larger than the text, and useless in a filter.
_VECTOR_FIELD = re.compile(r"(.*_)?(vectors?|embeddings?|emb)", re.IGNORECASE)


def extract_metadata(record: Mapping[Any, Any], excluded: Collection[str] = ()) -> dict[str, Any] | None:
    """Return the fields of `record` that are not in `excluded`, with normalized values, or None if there are none.

    Null values, vectors and values of unsupported types, such as bytes, are omitted.
    """
    metadata = {}
    for name, value in record.items():
        if name in excluded:
            continue
        normalized = _normalize_value(value, MAX_DEPTH)
        if normalized is not None and not _is_vector(name, normalized):
            metadata[_to_valid_text(name)] = normalized
    return metadata or None


def _is_vector(name: object, value: Any) -> bool:
    if type(value) not in (list, dict) or not _VECTOR_FIELD.fullmatch(str(name)):
        return False
    return not all(isinstance(item, str) for item in (value.values() if isinstance(value, dict) else value))


def _to_valid_text(value: object) -> str:
    """Return `str(value)` with lone surrogates replaced. JSON can escape them, but UTF-8 cannot encode them."""
    text = str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()


def _normalize_value(value: Any, depth: int) -> Any:
    """Return `value` as a built-in scalar, date, list or dict of at most `depth` levels, or None to omit it."""
    if type(value) is str:  # Fast path for the most common type.
        return _to_valid_text(value)
    if isinstance(value, enum.Enum):
        value = value.value
    if hasattr(value, "tolist"):  # A NumPy value. `tolist` turns a datetime64 in nanoseconds into an integer.
        is_time = getattr(value.dtype, "kind", "") == "M" if hasattr(value, "dtype") else False
        value = (value.astype("datetime64[us]") if is_time else value).tolist()
    match value:
        case bool() | int():
            return value if value.bit_length() < 1000 else None  # Its sort key is a float, which would overflow.
        case list() | tuple() | set() | frozenset() if depth:
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [normalized for item in items if (normalized := _normalize_value(item, depth - 1)) is not None]
        case dict() | Mapping() if depth:
            pairs = ((_to_valid_text(name), _normalize_value(item, depth - 1)) for name, item in value.items())
            return {name: item for name, item in pairs if item is not None} or None
        case float() if isinstance(value, NumberLiteral) and math.isfinite(value):
            return value
        case float() | Decimal():
            return float(value) if math.isfinite(value) else None  # pandas writes NaN for an empty cell.
        case datetime.datetime():
            return datetime.datetime.combine(value.date(), value.timetz()) if value == value else None  # NaT != NaT.
        case datetime.date():
            return value
        case str() | uuid.UUID() | os.PathLike() | datetime.time():
            return _to_valid_text(value)
    return None
